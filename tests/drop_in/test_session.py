import json
import pickle
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphweld as gw
from tests.peer import peer_session
from tests.runtime.models import assert_close, encoder, encoder_feeds, floats, parse

MODEL = parse(
    """graph_name (float[batch, 4] x, float[4] b, seq(double[?]) items, string[?] words, bool flag, float16[2] half)
        => (float[batch, 4] y, int64[?] size, int64 count, string[?] same, bool other, float16[2] negative) {
        y = Add(x, b) size = Shape(x) count = SequenceLength(items)
        same = Identity(words) other = Not(flag) negative = Neg(half)
    }""",
    b=floats(4),
)
MODEL.producer_name, MODEL.doc_string = "maker", "what it is"
onnx.helper.set_model_props(MODEL, {"labels": "a,b"})


@pytest.mark.parametrize("compiled", [False, True])
def test_it_describes_a_model_as_onnx_runtime_does(tmp_path, compiled):
    gw.compile(MODEL).save(tmp_path / "m.gweld")
    ours, theirs = (
        gw.InferenceSession(tmp_path / "m.gweld" if compiled else MODEL.SerializeToString()),
        peer_session(MODEL),
    )
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        mine, expected = ([(a.name, a.type, a.shape) for a in getattr(side, method)()] for side in (ours, theirs))
        assert mine == expected
    for name in vars(ours.get_modelmeta()):
        assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == theirs.get_providers()


def test_run_returns_the_named_outputs_in_order():
    model = parse("g (float[n] x) => (float[n] a, float[n] b) { a = Neg(x) b = Abs(x) }")
    session, feeds = gw.InferenceSession(model.SerializeToString()), {"x": floats(3)}
    for names in (None, [], ["b"], ["b", "a"]):
        assert_close(session.run(names, feeds), peer_session(model).run(names, feeds))
    assert_close(session.run(["a"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(floats(3))}), [-floats(3)])
    with pytest.raises(gw.GraphweldError, match="no output 'c'"):
        session.run(["c"], feeds)
    with pytest.raises(gw.GraphweldError, match="terminate"):
        session.run(None, feeds, gw.RunOptions(terminate=True))

    calls = queue.Queue()
    session.run_async(["a"], feeds, lambda *arguments: calls.put(arguments), "mine")
    results, *rest = calls.get(timeout=60)
    assert_close(results, [-floats(3)])
    assert rest == ["mine", ""]


@pytest.mark.parametrize("library", [gw, onnxruntime])
def test_the_options_of_either_library(tmp_path, library):
    options = library.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.enable_cpu_mem_arena = 3, 1, False
    options.execution_mode = library.ExecutionMode.ORT_SEQUENTIAL
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = gw.InferenceSession(encoder().SerializeToString(), options, library.get_available_providers())
    assert session._runner.session.threads == 3
    assert {step.property for step in session._runner.session.placement()} <= {None, "static_shape"}
    feeds = encoder_feeds(2, 5)
    assert_close(session.run(None, feeds), peer_session(onnx.load(tmp_path / "optimized.onnx")).run(None, feeds))


def test_a_free_dimension_override():
    options = gw.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    session = gw.InferenceSession(encoder().SerializeToString(), sess_options=options)
    assert [port.shape for port in session.get_inputs()] == [[2, "length"]] * 2


def test_another_provider_falls_back_to_the_cpu():
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(gw.GraphweldWarning, match="CUDAExecutionProvider"):
        session = gw.InferenceSession(encoder().SerializeToString(), providers=providers)
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_under_a_published_client(monkeypatch):
    """Magika tells file types apart with a model that comes in its wheel."""
    magika = pytest.importorskip("magika")
    root = Path(__file__).parents[2]
    samples = [(root / name).read_bytes() for name in ("LICENSE", "pyproject.toml", "src/graphweld/system/files.py")]
    original = magika.Magika()
    monkeypatch.setattr("magika.magika.rt", gw)
    replaced = magika.Magika()
    assert isinstance(replaced._onnx_session, gw.InferenceSession)
    for sample in samples:
        ours, theirs = replaced.identify_bytes(sample), original.identify_bytes(sample)
        assert ours.output.label == theirs.output.label
        assert ours.score == pytest.approx(theirs.score, abs=1e-4)
    assert ours.output.label == "python"


class Subclass(gw.InferenceSession):
    def __init__(self, path, options):
        super().__init__(path, options)
        self._session = self._options = "its own"


@pytest.mark.parametrize("library", [gw, onnxruntime])
def test_a_subclass_is_pickled_with_its_attributes_and_options(tmp_path, monkeypatch, library):
    monkeypatch.chdir(tmp_path)
    gw.save(parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(2)), "model.onnx")
    options, value = library.SessionOptions(), library.OrtValue.ortvalue_from_numpy(np.ones(2, "f4"))
    options.add_initializer("w", value)
    data = pickle.dumps(Subclass(Path("model.onnx"), options))
    monkeypatch.chdir("..")
    session = pickle.loads(data)
    assert (type(session), session._session, session._model_path) == (Subclass, "its own", "model.onnx")
    assert_close(session.run(None, {"x": floats(2)}), [floats(2) + 1])


@pytest.mark.parametrize("library", [gw, onnxruntime])
def test_profiling(tmp_path, library):
    assert gw.InferenceSession(encoder().SerializeToString()).end_profiling() == ""
    options = library.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = gw.InferenceSession(encoder().SerializeToString(), options)
    for length in 3, 5:
        session.run(None, encoder_feeds(2, length))
    path = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [path]
    events = json.loads(path.read_text())
    assert [event["name"] for event in events].count("model_run") == 2
    assert any("embed" in event["args"]["nodes"] for event in events if event["cat"] == "Node")


@pytest.mark.parametrize("library", [gw, onnxruntime])
@pytest.mark.parametrize("step", ["next = Neg(last)", "twice = Concat<axis=0>(last, last)  next = Unique(twice)"])
def test_terminate_stops_a_loop_that_would_never_end(library, step):
    model = parse(
        f"""g (float[2] x, int64 trips) => (float[?] y) {{
            y = Loop(trips, , x) <body = body (int64 i, bool going, float[?] last) => (bool still, float[?] next) {{
                still = Identity(going)  {step}
            }}>
        }}"""
    )
    session, options = gw.InferenceSession(model.SerializeToString()), library.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match=r"cancelled|terminate"):
        session.run(None, {"x": floats(2), "trips": np.array(2**60)}, options)
    options.terminate = False
    assert session.run(None, {"x": floats(2), "trips": np.array(2)}, options)[0].shape == (2,)
