"""The tree kernel against NumPy's traversal. tests/operators/ml holds both to ONNX Runtime's answers."""

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.operators.ml import trees
from tests.kernels.support import kernels_of
from tests.operators.compiled import assert_same, node_model
from tests.operators.ml.test_models import HOLED, MODES, STUMP, WHOLE, listed, random_trees, with_sets
from tests.peer import run_peer


def same_as_numpy(model, feeds, rows=(300,), tolerance=1e-6):
    session, plain = gw.compile(model, threads=2), gw.compile(model, disable=["native"])
    assert "trees" in kernels_of(session) and "trees" not in kernels_of(plain)
    for count in rows:
        given = {name: np.resize(x, (count, x.shape[1])) for name, x in feeds.items()}
        assert_same(list(session.run(given).values()), list(plain.run(given).values()), tolerance)
    return session


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_any_number_of_rows(aggregate):
    attributes = {"aggregate_function": aggregate, "base_values": listed(3), **random_trees("target", range(3))}
    model, feeds = node_model("TreeEnsembleRegressor", [HOLED], n_targets=3, **attributes)
    session = same_as_numpy(model, feeds, rows=(0, 1, 7, 8, 9, 300, 20_003))
    assert_same(list(session.run(feeds).values()), run_peer(model, feeds))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize(("targets", "labels"), [([0, 1, 2], [5, 9, 2]), ([0], [7, 3]), ([1], [7, 3])])
def test_classifiers(transform, targets, labels):
    attributes = {"classlabels_int64s": labels, "post_transform": transform, **random_trees("class", targets)}
    same_as_numpy(*node_model("TreeEnsembleClassifier", [HOLED], 2, **attributes))


def test_labels_that_are_strings():
    attributes = {"classlabels_strings": ["c", "a", "b"], **random_trees("class", range(3))}
    same_as_numpy(*node_model("TreeEnsembleClassifier", [WHOLE], 2, **attributes))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sets(dtype):
    same_as_numpy(*with_sets(dtype), rows=(3, 300))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
@pytest.mark.parametrize("tracks_missing", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_every_threshold_is_decided_exactly(mode, tracks_missing, dtype):
    """A stump for each threshold gives a target of its own. The rows are the thresholds and their neighbours."""
    thresholds = np.array([0.1, -0.1, 0.0, -0.0, 1.0, 2.0**24 + 1, 1e-50, -1e-50, 1e300, np.inf, -np.inf, np.nan])
    count = len(thresholds)
    stumps = {name: items * count for name, items in STUMP.items() if name != "n_targets"}
    stumps |= {"nodes_treeids": np.arange(count).repeat(3).tolist(), "nodes_modes": [mode, "LEAF", "LEAF"] * count}
    stumps |= dict.fromkeys(["target_treeids", "target_ids"], np.arange(count).repeat(2).tolist())
    stumps |= {"nodes_values": None, "nodes_values_as_tensor": thresholds.repeat(3), "n_targets": count}
    stumps["nodes_missing_value_tracks_true"] = [tracks_missing] * 3 * count
    with np.errstate(all="ignore"):
        x = thresholds.astype(dtype)
        x = np.concatenate([x, x - 1, x + 1] if dtype == "i8" else [x, *(np.nextafter(x, end) for end in x[9:11])])
    same_as_numpy(*node_model("TreeEnsembleRegressor", [x[:, None]], **stumps), rows=[len(x)], tolerance=0)


def test_a_tree_that_is_one_leaf():
    leaf = {name: items[2:] for name, items in STUMP.items() if name.startswith("nodes")}
    weight = {name: items[1:] for name, items in STUMP.items() if name.startswith("target")}
    same_as_numpy(*node_model("TreeEnsembleRegressor", [HOLED], n_targets=1, **leaf, **weight), rows=(1, 9))


def test_weights_that_the_kernel_cannot_rank_stay_in_numpy(tmp_path):
    attributes = STUMP | {"target_weights": [np.nan, 2.0], "aggregate_function": "MIN"}
    model, feeds = node_model("TreeEnsembleRegressor", [np.float32([[0], [5]])], **attributes)
    gw.compile(model).save(tmp_path / "trees.gweld")
    session = gw.compile(tmp_path / "trees.gweld")
    assert "weight is NaN" in session.placement()[0].reason
    np.testing.assert_array_equal(session.run(feeds)["y0"], [[np.nan], [2]])


def test_a_compiled_file_does_not_read_the_trees_again(tmp_path, monkeypatch):
    count = 400  # enough for the attributes to be stored as arrays
    stumps = {name: items * count for name, items in STUMP.items() if name != "n_targets"}
    stumps |= {"nodes_treeids": np.arange(count).repeat(3).tolist(), "nodes_values": listed(3 * count)}
    stumps |= {"target_treeids": np.arange(count).repeat(2).tolist(), "n_targets": 1}
    model, feeds = node_model("TreeEnsembleRegressor", [HOLED], **stumps)
    gw.compile(model).save(tmp_path / "native.gweld")
    gw.compile(model, disable=["native"]).save(tmp_path / "numpy.gweld")
    assert_same([gw.compile(tmp_path / "numpy.gweld").run(feeds)["y0"]], run_peer(model, feeds))
    monkeypatch.delattr(trees, "read_node_lists")
    assert_same([gw.compile(tmp_path / "native.gweld").run(feeds)["y0"]], run_peer(model, feeds))


def test_a_plan_that_holds_for_many_numbers_of_rows(monkeypatch):
    monkeypatch.delenv("GRAPHWELD_GUARD")  # which plans each shape apart
    model, _ = node_model("TreeEnsembleRegressor", [HOLED], n_targets=1, **random_trees("target", [0]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("offset", onnx.TensorProto.FLOAT, [1]))
    model.graph.node.append(onnx.helper.make_node("Add", ["y0", "offset"], ["sum"]))
    model.graph.output[0].name = "sum"
    session = gw.compile(model, threads=2)
    for rows in (140, 150, 299, 77, 200):
        feeds = {"x0": HOLED[:rows], "offset": np.ones(1, "f4")}
        assert_same([session.run(feeds)["sum"]], run_peer(model, feeds))
