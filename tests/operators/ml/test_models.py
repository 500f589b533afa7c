"""Linear models, support vector machines and trees, in forms that the converters seldom write."""

import numpy as np
import pytest

import graphweld as gw
from tests.operators.compiled import answer, assert_same, check, node_model, run
from tests.operators.oracle import normal
from tests.peer import run_peer

X = 2 * normal(40, 3)
TYPES = pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
TRANSFORMS = pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])


def listed(count, seed=0):
    return normal(count, seed=seed).tolist()


@TYPES
@TRANSFORMS
def test_linear_classifier(dtype, transform):
    weights = {"coefficients": listed(9), "intercepts": [0.0, 1.0, -1.0], "post_transform": transform}
    check("LinearClassifier", [X.astype(dtype)], 2, classlabels_strings=["c", "a", "b"], **weights)


def test_linear_classifier_with_one_score_for_two_classes():
    weights = {"coefficients": listed(3), "intercepts": [0.5], "classlabels_ints": [7, 3]}
    check("LinearClassifier", [X], 2, **weights)
    check("LinearClassifier", [X[0]], 2, **weights)
    positive = 1 / (1 + np.exp(-X @ normal(3) - 0.5))
    _, scores = answer("LinearClassifier", [X], 2, post_transform="LOGISTIC", **weights)
    np.testing.assert_allclose(scores, np.stack([1 - positive, positive], 1), atol=1e-6)


def test_probit():
    x = np.float32([[0], [0.025], [0.5], [1], [2]])
    (y,) = answer("LinearRegressor", [x], coefficients=[1.0], post_transform="PROBIT")
    np.testing.assert_allclose(y[:, 0], [-np.inf, -1.959964, 0, np.inf, np.nan], atol=1e-6)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 1, 1]], ids=str)
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_support_vectors(kernel, counts, has_probabilities):
    pairs = len(counts) * (len(counts) - 1) // 2
    shared = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 3.0], "support_vectors": listed(15)}
    own = {"coefficients": listed(5 * len(counts) - 5), "rho": listed(pairs), "vectors_per_class": counts}
    own |= {"prob_a": listed(pairs, 1), "prob_b": listed(pairs, 2)} if has_probabilities else {}
    check("SVMClassifier", [X], 2, classlabels_ints=[4, 2, 9, 1][: len(counts)], tolerance=1e-4, **shared, **own)
    check("SVMRegressor", [X], n_supports=5, coefficients=listed(5), rho=[0.1], one_class=int(pairs > 1), **shared)


def test_support_vector_operators_without_vectors():
    shared = {"rho": [0.1], "kernel_params": [0.0] * 3}
    check("SVMClassifier", [X], 2, classlabels_ints=[4, 2, 9], coefficients=listed(9), **shared)
    check("SVMRegressor", [X], coefficients=listed(3), **shared)


MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
WHOLE = np.random.default_rng(0).integers(-2, 3, (300, 3))
HOLED = np.where(normal(300, 3) > 1, np.nan, WHOLE).astype("f4")


def random_trees(stem, targets, modes=MODES):
    """Five trees of uneven depth, whose leaves have weights for some of the targets."""
    generator, nodes, weights = np.random.default_rng(1), [], []

    def grow(tree, depth):
        node = [tree, sum(row[0] == tree for row in nodes), 0, 0.0, "LEAF", 0, 0, 0]
        nodes.append(node)
        if depth < 6 and generator.random() > depth / 6:
            test = [int(generator.integers(3)), float(generator.integers(-2, 3)), modes[generator.integers(len(modes))]]
            node[2:] = *test, grow(tree, depth + 1), grow(tree, depth + 1), int(generator.integers(2))
        else:
            chosen = generator.permutation(targets)[: max(len(targets) - 1, 1)]
            weights.extend([tree, node[1], int(target), generator.normal()] for target in chosen)
        return node[1]

    for tree in range(5):
        grow(3 * tree, 0)
    names = "treeids nodeids featureids values modes truenodeids falsenodeids missing_value_tracks_true"
    names = [
        *(f"nodes_{name}" for name in names.split()),
        *(f"{stem}_{n}" for n in ("treeids", "nodeids", "ids", "weights")),
    ]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*weights, strict=True)]), strict=True))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("x", [HOLED, HOLED.astype("f8")], ids=["float", "double"])
def test_tree_regressor(aggregate, targets, x):
    trees = random_trees("target", range(targets))
    check(
        "TreeEnsembleRegressor",
        [x],
        n_targets=targets,
        aggregate_function=aggregate,
        base_values=listed(targets),
        **trees,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("x", [HOLED, WHOLE.astype("f4")], ids=["holed", "whole"])
def test_trees_of_one_mode(mode, x):
    check("TreeEnsembleRegressor", [x], version=1, n_targets=1, **random_trees("target", [0], [mode]))


@TYPES
@TRANSFORMS
def test_tree_classifier(dtype, transform):
    options = {"classlabels_strings": ["c", "a", "b"], "base_values": listed(3), "post_transform": transform}
    check("TreeEnsembleClassifier", [WHOLE.astype(dtype)], 2, **options, **random_trees("class", range(3)))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
@pytest.mark.parametrize(("target", "base"), [(0, {}), (0, {"base_values": [0.3]}), (1, {})])
def test_binary_tree_classifier(transform, target, base):
    trees = random_trees("class", [target])
    check("TreeEnsembleClassifier", [HOLED], 2, classlabels_int64s=[7, 3], post_transform=transform, **base, **trees)


STUMP = {
    **{"nodes_treeids": [0, 0, 0], "nodes_nodeids": [0, 1, 2], "nodes_featureids": [0, 0, 0], "n_targets": 1},
    **{"nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0]},
    **{"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "target_weights": [0.0, 2.0]},
    "nodes_values": [1.0, 0.0, 0.0],
}


def test_one_target_is_transformed_too():
    assert answer("TreeEnsembleRegressor", [np.float32([[0]])], post_transform="LOGISTIC", **STUMP)[0] == 0.5


def test_double_thresholds_are_not_rounded():
    thresholds = {"nodes_values": None, "nodes_values_as_tensor": np.array([1 + 1e-12, 0, 0])}
    (y,) = answer("TreeEnsembleRegressor", [np.array([[1 + 1e-12], [1 + 2e-12]])], **STUMP | thresholds)
    assert y.tolist() == [[0], [2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_truenodeids": [5, 0, 0]}, "tree 0 has no node 5"),
        ({"nodes_nodeids": [0, 1, 1]}, "has node 1 twice"),
        ({"nodes_featureids": [3, 0, 0]}, "read 4 features, but its input has 3"),
        ({"nodes_featureids": [-1, 0, 0]}, "nodes_featureids has -1"),
        ({"target_ids": [0, 1]}, "target_ids has 1"),
        ({"nodes_values": [1.0]}, "equal lengths"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode 'BRANCH'"),
    ],
)
def test_a_malformed_tree_is_refused(change, message):
    with pytest.raises(gw.GraphweldError, match=f"node 'it'.*{message}"):
        answer("TreeEnsembleRegressor", [X], **STUMP | change)


def with_sets(dtype, aggregate=1, transform=0):
    return node_model(
        "TreeEnsemble",
        [HOLED.astype(dtype)],
        version=5,
        n_targets=2,
        aggregate_function=aggregate,
        post_transform=transform,
        tree_roots=[0, 3],
        nodes_featureids=[0, 1, 2, 1],
        nodes_modes=np.uint8([6, 1, 6, 2]),
        nodes_splits=np.array([0, 1, 0, -1], dtype),
        membership_values=np.array([2, -1, np.nan, 0, 1, 2, np.nan], dtype),
        nodes_missing_value_tracks_true=[0, 1, 0, 0],
        nodes_truenodeids=[1, 0, 2, 4],
        nodes_trueleafs=[0, 1, 1, 1],
        nodes_falsenodeids=[2, 1, 3, 5],
        nodes_falseleafs=[0, 1, 1, 1],
        leaf_targetids=[0, 1, 0, 1, 0, 1],
        leaf_weights=normal(6).astype(dtype),
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("aggregate", range(4))
def test_tree_ensemble_with_sets(dtype, aggregate):
    case = with_sets(dtype, aggregate)
    assert_same(run(*case), run_peer(*case))


def test_tree_ensemble_numbers_its_transforms_as_the_standard_does():
    """ONNX Runtime swaps these two."""
    powers = np.exp(run(*with_sets("f4"))[0])
    assert_same(run(*with_sets("f4", transform=1)), [powers / powers.sum(1, keepdims=True)])
    assert_same(run(*with_sets("f4", transform=2)), [powers / (1 + powers)])
