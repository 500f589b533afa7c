"""Inner outputs and the ranks of inputs, which may each take another translation."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import graphweld as gw
from graphweld.cli import main
from tests.formats.mxnet.recorded import assert_agree, cases, run_in_onnxruntime, unpack
from tests.formats.mxnet.writing import DENSE_WEIGHTS, graph, normal, write
from tests.peer import peer_session

INNER = [case for case in cases("interface") if "/inner_" in case]
RANKS = [case for case in cases("interface") if "/ranks_" in case]


def assert_named(results, names, expected):
    assert list(results) == names
    for name, wanted in zip(names, expected, strict=True):
        np.testing.assert_allclose(results[name], wanted, rtol=1e-5, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize("case", INNER)
def test_every_name_that_get_internals_lists(case, loads_first, tmp_path):
    recording = unpack(case, tmp_path)
    names = recording.feeds.pop("internals").tolist()
    session = gw.compile(gw.load(recording.symbol) if loads_first else recording.symbol, outputs=names)
    assert_named(session.run(recording.feeds), names, recording.outputs)


@pytest.mark.parametrize("case", ["interface/inner_merged_away", "interface/inner_named_otherwise"])
def test_each_name_by_itself(case, tmp_path):
    recording = unpack(case, tmp_path)
    names, model = recording.feeds.pop("internals").tolist(), gw.load(recording.symbol)
    for name, expected in zip(names, recording.outputs, strict=True):
        assert_named(gw.compile(model, outputs=[name]).run(recording.feeds), [name], [expected])


def test_a_converted_model_keeps_the_names_of_the_values_that_it_has(tmp_path):
    recording = unpack("interface/inner_named_otherwise", tmp_path)
    expected = dict(zip(recording.feeds.pop("internals").tolist(), recording.outputs, strict=True))
    gw.save(gw.load(recording.symbol, shapes=recording.shapes), tmp_path / "m.onnx")
    names = [name for name in expected if name.endswith(("_loss", "_output0"))]
    results = gw.compile(tmp_path / "m.onnx", outputs=names).run(recording.feeds)
    assert_named(results, names, [expected[name] for name in names])
    indices = next(name for name in expected if name.startswith("topk") and name.endswith("_output1"))
    with pytest.raises(gw.GraphweldError, match="no such value"):  # and not the integers of ONNX's TopK
        gw.compile(tmp_path / "m.onnx", outputs=[indices])


@pytest.mark.parametrize(
    "head", [("Custom", "fc label", {"op_type": "target"}), ("FullyConnected", "fc head_weight head_bias", {})]
)
def test_what_lies_beyond_the_outputs_need_not_load(head, tmp_path):
    steps = [("fc", "FullyConnected", "data fc_weight fc_bias", {"num_hidden": "2"}), ("head", *head)]
    path, images = write(tmp_path, graph(*steps), DENSE_WEIGHTS), normal(5, 3, 4)
    expected = images.reshape(5, 12) @ DENSE_WEIGHTS["arg:fc_weight"].T + DENSE_WEIGHTS["arg:fc_bias"]
    assert_named(gw.compile(path, outputs=["fc_output"]).run({"data": images}), ["fc_output"], [expected])
    with pytest.raises(gw.GraphweldError, match=r"Custom \(target\).*outputs=|lacks weights"):
        gw.compile(path, outputs=["head_output"])
    for name, message in (("fc_outputs", "no such value"), ("fc_output3", "node fc has no output 3")):
        with pytest.raises(gw.GraphweldError, match=message):
            gw.compile(path, outputs=["fc_output", name])


@pytest.mark.parametrize("case", RANKS)
def test_ranks_come_from_the_run_or_from_later_shapes(case, tmp_path):
    recording = unpack(case, tmp_path)
    model = gw.load(recording.symbol)
    assert len(model.graph.inputs[0].shape) < recording.feeds["data0"].ndim
    for shapes in (None, recording.shapes):
        assert_agree(model, gw.compile(model, shapes=shapes).run(recording.feeds).values(), recording.outputs)


@pytest.mark.parametrize("case", RANKS)
def test_a_gradient_takes_the_ranks_of_the_run(case, tmp_path):
    recording = unpack(case, tmp_path)
    results = gw.compile(gw.grad(recording.symbol, iter(["data0"]))).run(recording.feeds)
    expected = gw.compile(gw.grad(gw.load(recording.symbol, shapes=recording.shapes), "data0")).run(recording.feeds)
    assert_named(results, list(expected), expected.values())


def test_quantizing_takes_the_ranks_of_the_samples(tmp_path):
    recording = unpack("interface/ranks_repeated", tmp_path)
    model = gw.quantize(recording.symbol, iter([recording.feeds]), mode="full")
    assert any(node.op_type == "QuantizeLinear" for node in model.graph)
    assert_agree(model, gw.compile(model).run(recording.feeds).values(), recording.outputs, 0.03)


def test_samples_of_a_rank_that_the_graph_rules_out_are_refused(tmp_path):
    with pytest.raises(gw.GraphweldError, match="input 'data' has rank 2, which the model does not take"):
        gw.quantize(unpack("gluon/optimize_for", tmp_path).symbol, [{"data": normal(2, 3)}])


def test_commands_take_the_ranks_of_their_input(tmp_path):
    recording = unpack("interface/ranks_with_state", tmp_path)
    np.savez(tmp_path / "in.npz", **recording.feeds)
    given = [str(recording.symbol), "--input", str(tmp_path / "in.npz")]
    assert not main(["verify", *given])
    assert not main(["explain", *given, "--runs=1"])
    assert not main(["bench", *given, "--rounds=1"])
    assert not main(["compile", *given, "-o", str(tmp_path / "m.gweld")])
    results = gw.compile(tmp_path / "m.gweld").run(recording.feeds)
    assert_agree(gw.load(recording.symbol), results.values(), recording.outputs)


def test_commands_give_inner_outputs(tmp_path):
    recording = unpack("interface/inner_merged_away", tmp_path)
    names = recording.feeds.pop("internals").tolist()
    np.savez(tmp_path / "in.npz", **recording.feeds)
    given = [str(recording.symbol), "--input", str(tmp_path / "in.npz"), "--outputs", ",".join(names)]
    assert not main(["verify", *given])
    assert not main(["explain", *given, "--runs=1"])
    assert not main(["run", *given, "-o", str(tmp_path / "out.npz")])
    assert_named(dict(np.load(tmp_path / "out.npz")), names, recording.outputs)


def test_unshifted_roi_align_fits_every_operator_set(tmp_path):
    def load(aligned, opset):
        step = ("n", "_contrib_ROIAlign", "x rois", {"pooled_size": "(2,2)", "spatial_scale": "1", "aligned": aligned})
        return gw.load(write(tmp_path, graph(step)), opset=opset)

    feeds = {"x": normal(1, 2, 5, 5), "rois": np.float32([[0, 0.5, 1, 3, 4]])}
    np.testing.assert_array_equal(*(run_in_onnxruntime(load("False", opset), feeds) for opset in (14, 21)))
    with pytest.raises(gw.GraphweldError, match=r"\(RoiAlign\) needs operator set 16 or later, not 14"):
        load("True", 14)


@pytest.mark.parametrize("opset", ["13", "25", "new"])
def test_an_operator_set_out_of_range_is_wrong_usage(opset, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["convert", "m-symbol.json", "-o", str(tmp_path / "m.onnx"), "--opset", opset])


@pytest.mark.parametrize("case", ["int8/residual", "int8/attention"])
def test_int8_loads_in_the_mode_of_onnxruntime_that_does_not_saturate(case, tmp_path):
    recording, options = unpack(case, tmp_path), onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    model = gw.load(recording.symbol)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    assert_agree(model, session.run(None, recording.feeds), recording.outputs, 0.03)


@pytest.mark.parametrize("case", cases("int8"))
def test_int8_loads_in_onnxruntime_and_gives_the_same_at_a_later_operator_set(case, tmp_path, caplog):
    recording = unpack(case, tmp_path)
    usual, later = (gw.load(recording.symbol, shapes=recording.ranks, opset=opset) for opset in (None, 21))
    peer_session(later, optimize=True)
    assert_agree(later, run_in_onnxruntime(later, recording.feeds), run_in_onnxruntime(usual, recording.feeds), 0)
    assert not caplog.records
