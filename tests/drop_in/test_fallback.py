import pickle
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import graphweld as gw
from tests.peer import run_peer
from tests.runtime.models import assert_close, floats, parse

pytestmark = pytest.mark.filterwarnings("error::graphweld.GraphweldWarning")


def microsoft(text, **weights):
    model = parse(text, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


INVERSE = microsoft(
    "g (float[2, 2] x) => (float[2, 2] y) { i = com.microsoft.Inverse(x)  e = Mish(i)  y = MatMul(e, w) }",
    w=floats(2, 2, seed=1),
)
FEEDS = {"x": floats(2, 2)}
# ONNX Runtime takes a declared scalar to mean any shape.
CARELESS = parse("g (float x) => (float y) { y = Neg(x) }")


def test_only_the_missing_operator_goes_to_onnx_runtime_with_one_warning():
    with pytest.warns(gw.GraphweldWarning, match="lacks, Inverse: node") as caught:
        session = gw.InferenceSession(INVERSE.SerializeToString())
        assert_close(session.run(None, FEEDS), run_peer(INVERSE, FEEDS))
    assert len(caught) == 1
    tiers = [step.tier for step in session._runner.session.placement()]
    assert tiers.count("delegate") == 1 and {"generated", "onednn"} & set(tiers)


def test_a_variant_that_we_lack():
    model = microsoft(
        """g (float[1, 2, 8] x) => (float[1, 2, 8] y, float[2, 1, 2, 2, 4] present) {
            y, present = com.microsoft.Attention<num_heads = 2, unidirectional = 1, do_rotary = 0>(x, w, b)
        }""",
        w=floats(8, 24),
        b=floats(24),
    )
    feeds = {"x": floats(1, 2, 8)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphweld.operators.signatures.Signature.objection", lambda *arguments: "it is a rare variant")
        with pytest.warns(gw.GraphweldWarning, match="lacks, Attention"):
            session = gw.InferenceSession(model.SerializeToString())
    assert_close(session.run(None, feeds), run_peer(model, feeds))


def test_the_error_names_a_way_out_that_works(monkeypatch):
    with pytest.raises(gw.GraphweldError, match=r"'Inverse'.*backend=\['cpu', 'onnxruntime'\]"):
        gw.compile(INVERSE)
    session = gw.compile(INVERSE, backend=["cpu", "onnxruntime"], options={"onnxruntime_operators": "missing"})
    assert_close(list(session.run(FEEDS).values()), run_peer(INVERSE, FEEDS))
    monkeypatch.setitem(sys.modules, "onnxruntime.capi.onnxruntime_inference_collection", None)
    with pytest.raises(gw.GraphweldError, match=r"'Inverse'.*pip install onnxruntime"):
        gw.InferenceSession(INVERSE.SerializeToString())


def test_a_file_in_its_own_format(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(INVERSE.SerializeToString(), options)
    with pytest.warns(gw.GraphweldWarning, match="whole model"):
        session = gw.InferenceSession(tmp_path / "model.ort")
    binding = session.io_binding()
    binding.bind_cpu_input(session.get_inputs()[0].name, FEEDS["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    for results in session.run(None, FEEDS), binding.copy_outputs_to_cpu():
        assert_close(results, run_peer(INVERSE, FEEDS))


def test_a_run_that_only_onnx_runtime_takes():
    session = gw.InferenceSession(CARELESS.SerializeToString())
    with pytest.warns(gw.GraphweldWarning, match="takes the runs.*rank 2"):
        assert_close(session.run(None, FEEDS), [-FEEDS["x"]])
    assert_close(session.run(None, FEEDS), [-FEEDS["x"]])


def test_a_replaced_file_does_not_answer_for_the_one_that_was_opened(tmp_path):
    gw.save(CARELESS, tmp_path / "model.onnx")
    session = gw.InferenceSession(tmp_path / "model.onnx")
    gw.save(parse("g (float x) => (float y) { y = Abs(x) }"), tmp_path / "model.onnx")
    with pytest.raises(gw.GraphweldError, match="rank 2"):
        session.run(None, FEEDS)


GATHER = parse("g (float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }").SerializeToString()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda library: library.InferenceSession("no such file.onnx"),
        lambda library: library.InferenceSession(b"not a model"),
        lambda library: library.InferenceSession(
            parse("g (float x) => (float y) { y = custom.F(x) }").SerializeToString()
        ),
        lambda library: library.InferenceSession(GATHER).run(None, {"x": floats(2)}),
        lambda library: library.InferenceSession(GATHER).run(None, {"x": floats(3), "i": np.array([0])}),
        lambda library: library.InferenceSession(GATHER).run(
            None, {"x": floats(2), "i": np.array([0]), "z": floats(1)}
        ),
        lambda library: library.InferenceSession(GATHER).run(["z"], {"x": floats(2), "i": np.array([0])}),
        lambda library: library.InferenceSession(GATHER).run(None, {"x": floats(2), "i": np.array([5])}),
    ],
)
def test_errors_are_of_onnx_runtime_s_classes_too(mistake):
    with pytest.raises(
        (ValueError, errors.Fail, errors.InvalidArgument, errors.NoSuchFile, errors.InvalidProtobuf)
    ) as theirs:
        mistake(onnxruntime)
    with pytest.raises(theirs.type) as ours:
        mistake(gw)
    for error in ours.value, pickle.loads(pickle.dumps(ours.value)):
        assert isinstance(error, gw.GraphweldError) and isinstance(error, theirs.type)
        assert str(error) == str(ours.value)


def test_a_quantized_operator_is_ours_with_optimizations_off():
    model = microsoft(
        "g (uint8[3] a) => (uint8[3] y) { y = com.microsoft.QLinearAdd(a, s, z, a, s, z, s, z) }",
        s=np.float32(0.1),
        z=np.uint8(0),
    )
    options = gw.SessionOptions(graph_optimization_level=gw.GraphOptimizationLevel.ORT_DISABLE_ALL)
    (result,) = gw.InferenceSession(model.SerializeToString(), options).run(None, {"a": np.uint8([1, 2, 3])})
    assert result.tolist() == [2, 4, 6]


@pytest.mark.parametrize("given", [np.array([4]), [4], np.array([[4]])])
def test_a_list_of_one_for_a_scalar(given):
    session = gw.compile(parse("g (int64 rate, int64[2] x) => (int64[2] y) { y = Mul(x, rate) }"))
    assert session.run({"rate": given, "x": np.array([1, 2])})["y"].tolist() == [4, 8]


@pytest.mark.parametrize("end", [2**63 - 1, 2**31 - 1, 2**40])
@pytest.mark.parametrize("axis", ["5", "n"])
def test_a_backward_slice_to_the_end(end, axis):
    model = parse(
        f"""g (float[{axis}] x) => (float[?] y, int64[1] size, int64[?] sizes) {{
            cut = Slice(x, start, end, zero, step)  y = Neg(cut)  size = Shape(cut)
            shape = Shape(x)  sizes = Slice(shape, start, end, zero, step)
        }}""",
        start=[-1],
        end=[end],
        zero=[0],
        step=[-2],
    )
    feeds = {"x": floats(5)}
    assert_close(list(gw.compile(model).run(feeds).values()), run_peer(model, feeds))
