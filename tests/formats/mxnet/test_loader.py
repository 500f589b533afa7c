import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.cli import main
from tests.formats.mxnet.recorded import assert_agree, cases, run_in_onnxruntime, unpack
from tests.formats.mxnet.writing import DENSE, DENSE_WEIGHTS, graph, normal, params_bytes, write
from tests.peer import run_peer


def bias_of(model):
    return model.graph.initializers["fc_bias"].const_value.numpy()[0]


@pytest.fixture
def epochs(tmp_path):
    for epoch in (0, 9, 10000):
        weights = DENSE_WEIGHTS | {"arg:fc_bias": np.full(2, epoch, np.float32)}
        (tmp_path / f"m-{epoch:04d}.params").write_bytes(params_bytes(weights))
    (tmp_path / "m-large-20000.params").write_bytes(b"another model's")
    write(tmp_path, DENSE)
    return tmp_path


def test_ways_to_name_a_checkpoint(epochs):
    assert bias_of(gw.load(epochs / "m-symbol.json")) == bias_of(gw.load(epochs / "m")) == 10000
    assert bias_of(gw.load(epochs / "m", epoch=0)) == 0
    assert bias_of(gw.load(epochs / "m-0009.params")) == 9
    assert bias_of(gw.load(epochs / "m-symbol.json", params=epochs / "m-0009.params")) == 9


def test_a_missing_epoch_lists_those_present(epochs):
    with pytest.raises(gw.GraphweldError, match=r"m-0003\.params.*0, 9, 10000"):
        gw.load(epochs / "m", epoch=3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, r"needs weights \(fc_weight, fc_bias\).*m-NNNN\.params"),
        ({"fc_weight": normal(2, 12)}, r"m-0000\.params lacks.*: fc_bias"),
        ({"0.weight": normal(2, 12)}, "save_parameters"),
        (DENSE_WEIGHTS | {"arg:fc_weight": normal(3, 12)}, r"node fc .*fc_weight \(3, 12\).*m-0000\.params"),
        (DENSE_WEIGHTS | {"arg:fc_bias": normal(5)}, r"fc_bias has shape \(5\).*m-0000\.params"),
    ],
)
def test_missing_and_mismatched_weights_are_named(tmp_path, weights, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.load(write(tmp_path, DENSE, weights))


def test_a_bare_graph_takes_its_weights_as_inputs(tmp_path):
    path = write(tmp_path, DENSE).rename(tmp_path / "graph.json")
    with pytest.warns(gw.GraphweldWarning, match="fc_weight, fc_bias"):
        model = gw.load(path)
    feeds = {"data": normal(1, 12), "fc_weight": normal(2, 12), "fc_bias": normal(2)}
    expected = feeds["data"] @ feeds["fc_weight"].T + feeds["fc_bias"]
    np.testing.assert_allclose(run_in_onnxruntime(model, feeds)[0], expected, 1e-5)


def test_unsupported_operators_are_listed_together(tmp_path):
    steps = [
        ("a", "Correlation", "x x", {}),
        ("b", "Custom", "a", {"op_type": "proposal"}),
        ("c", "Correlation", "b b", {}),
    ]
    with pytest.raises(gw.GraphweldError, match=r"Correlation x2, Custom \(proposal\) x1"):
        gw.load(write(tmp_path, graph(*steps)))


def test_what_only_makes_a_label_is_dropped(tmp_path):
    steps = [("target", "Custom", "label", {"op_type": "assign"}), ("out", "SoftmaxOutput", "data target", {})]
    assert [value.name for value in gw.load(write(tmp_path, graph(*steps))).graph.inputs] == ["data"]


def test_names_follow_mxnet(tmp_path):
    steps = [("sum", "elemwise_add", "data1 data0", {}), ("sum", "relu", "sum", {})]
    model = gw.load(write(tmp_path, graph(*steps, heads=["sum", "sum", "data0"])))
    assert [value.name for value in model.graph.inputs] == ["data0", "data1"]
    assert [value.name for value in model.graph.outputs] == ["sum_output", "sum_output_1", "data0_output"]
    assert model.graph.inputs[0].shape == model.graph.inputs[1].shape


NETWORKS = [
    case for case in cases("gluon", "mxnet2") if not any(word in case for word in ("int8", "nested", "operators"))
]


@pytest.mark.parametrize("case", [*NETWORKS, "int8/residual", "layers/multibox_detection", "tensors/interleaved"])
def test_networks_load_without_shapes_and_with_free_axes(case, tmp_path):
    recording = unpack(case, tmp_path)
    model = gw.load(recording.symbol)
    assert not any(isinstance(size, int) for value in model.graph.inputs for size in value.shape)
    ranks = {value.name: len(value.shape) for value in model.graph.inputs}
    assert ranks == {name: feed.ndim for name, feed in recording.feeds.items()}


def test_the_lowest_rank_is_taken_and_shapes_override_it(tmp_path):
    path, images = write(tmp_path, DENSE, DENSE_WEIGHTS), normal(5, 3, 2, 2)
    assert len(gw.load(path).graph.inputs[0].shape) == 2
    model = gw.load(path, shapes={"data": ("batch", 3, None, 2)})
    assert model.graph.inputs[0].shape[0].value == "batch"
    expected = images.reshape(5, 12) @ DENSE_WEIGHTS["arg:fc_weight"].T + DENSE_WEIGHTS["arg:fc_bias"]
    np.testing.assert_allclose(run_in_onnxruntime(model, {"data": images})[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"x": (1, 12)}, "no input 'x'.*data"), ({"data": 12}, "tuple of sizes"), ({"data": (1, 13)}, "node fc")],
)
def test_shapes_that_do_not_fit_are_refused(tmp_path, shapes, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.load(write(tmp_path, DENSE, DENSE_WEIGHTS), shapes=shapes)


def test_an_input_is_not_broadcast_up_by_a_weight(tmp_path):
    path = write(tmp_path, graph(("sum", "broadcast_add", "data table", {})), {"table": normal(1, 4, 2)})
    assert len(gw.load(path).graph.inputs[0].shape) == 3


def test_nor_by_a_table_of_positions(tmp_path):
    steps = [
        ("steps", "_contrib_arange_like", "data", {"axis": "1"}),
        ("row", "Reshape", "steps", {"shape": "(1,-1,1)"}),
    ]
    path = write(tmp_path, graph(*steps, ("sum", "broadcast_add", "data row", {})))
    assert len(gw.load(path).graph.inputs[0].shape) == 3


def test_ranks_of_many_inputs_are_found(tmp_path):
    names = " ".join(f"feature{number}" for number in range(60))
    model = gw.load(write(tmp_path, graph(("all", "Concat", names, {"dim": "2"}))))
    assert {len(value.shape) for value in model.graph.inputs} == {3}


def test_a_saved_model_runs_on_other_sizes(tmp_path):
    recording = unpack("gluon/lstm", tmp_path)
    model = gw.load(recording.symbol)
    gw.save(model, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    outputs = run_in_onnxruntime(gw.load(tmp_path / "m.onnx"), {"data": recording.feeds["data"][1:]})
    assert_agree(model, outputs, [recording.outputs[0][1:]])


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_rank_that_the_graph_leaves_open_comes_from_the_run(loads_first, tmp_path):
    recording = unpack("models/foreach_rows", tmp_path)
    model = gw.load(recording.symbol)
    assert len(model.graph.inputs[0].shape) == 1
    session = gw.compile(model if loads_first else recording.symbol)
    recording.symbol.unlink()
    assert_agree(model, session.run(recording.feeds).values(), recording.outputs)
    column = session.run({"data": recording.feeds["data"][:, 0]})
    assert_agree(model, column.values(), [recording.outputs[0][:, :1], recording.outputs[1][:1]])


def test_a_rank_that_the_graph_rules_out_is_refused(tmp_path):
    with pytest.raises(gw.GraphweldError, match=r"input 'data' .* of rank 2, but the model takes .* of rank 4"):
        gw.compile(unpack("gluon/optimize_for", tmp_path).symbol).run({"data": normal(2, 3)})


def test_an_edited_model_keeps_its_ranks(tmp_path):
    model = gw.load(write(tmp_path, DENSE, DENSE_WEIGHTS))
    model.graph.initializers["fc_bias"].const_value = ir.tensor(normal(2))
    with pytest.raises(gw.GraphweldError, match=r"(?s)data.*rank.*shapes="):
        gw.compile(model).run({"data": normal(5, 3, 2, 2)})


def test_every_inner_output_answers_to_its_name_in_mxnet(tmp_path):
    recording = unpack("models/inner_outputs", tmp_path)
    names = recording.feeds.pop("internals").tolist()
    assert any(name.startswith("sg_mkldnn_conv_bn_act") for name in names)
    results = gw.compile(recording.symbol, outputs=names).run(recording.feeds)
    for name, expected in zip(names, recording.outputs, strict=True):
        np.testing.assert_allclose(results[name], expected, atol=1e-5, err_msg=name)


def test_int8_that_is_reshaped_loads_in_onnxruntime(tmp_path):
    recording = unpack("int8/flattened", tmp_path)
    # Its optimizer must accept the model. Its answers are checked unfused, since its int8 kernels may saturate.
    (result,) = run_peer(gw.load(recording.symbol), recording.feeds, optimize=True)
    assert result.shape == recording.outputs[0].shape


@pytest.mark.parametrize("opset", [14, 17, 20])
@pytest.mark.parametrize("case", ["gluon/nested", "gluon/lstm", "gluon/fused_attention", "models/faster_rcnn"])
def test_convert_writes_the_operator_set_that_is_asked_for(case, opset, tmp_path):
    recording = unpack(case, tmp_path)
    shapes = [f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in recording.shapes.items()]
    assert not main(["convert", str(recording.symbol), "-o", str(tmp_path / "m.onnx"), f"--opset={opset}", *shapes])
    model = gw.load(tmp_path / "m.onnx")
    assert model.opset_imports == {"": opset}
    assert_agree(model, run_in_onnxruntime(model, recording.feeds), recording.outputs)


def test_an_operator_set_that_cannot_hold_the_model_is_refused(tmp_path):
    path = write(tmp_path, graph(("n", "BilinearSampler", "x grid", {})))
    with pytest.raises(gw.GraphweldError, match=r"node .n. \(GridSample\) needs operator set 16 or later, not 15"):
        gw.load(path, opset=15)
    with pytest.raises(gw.GraphweldError, match="from 14 to 24, not 9"):
        gw.load(path, opset=9)
    with pytest.raises(gw.GraphweldError, match="is not one"):
        gw.load(gw.load(path), opset=19)
