import numpy as np
import onnx
import onnxruntime
import pytest

import graphweld as gw
from tests.runtime.models import parse

FIVES = np.full((2, 2), 5, "f4")
VALUE = onnxruntime.OrtValue.ortvalue_from_numpy(FIVES)
FEEDS = {"x": np.ones((1, 2), "f4")}
either_library = pytest.mark.parametrize("library", [gw, onnxruntime])


def product(inputs=""):
    return parse(f"g (float[n, 2] x{inputs}) => (float[n, 2] y) {{ y = MatMul(x, w) }}", w=np.eye(2, dtype="f4"))


def answer(source, options=None):
    return gw.InferenceSession(source, options).run(None, FEEDS)[0].tolist()


@pytest.fixture(autouse=True)
def swapped(monkeypatch, tmp_path):
    monkeypatch.setattr(onnxruntime, "InferenceSession", gw.InferenceSession)
    monkeypatch.chdir(tmp_path)
    onnx.save(product(), "external.onnx", save_as_external_data=True, location="weights", size_threshold=0)


@either_library
def test_an_initializer_takes_effect(library):
    options = library.SessionOptions()
    options.add_initializer("w", VALUE)
    options.add_initializer("of another model", VALUE)
    options.intra_op_num_threads = 2
    constant = parse(
        "g (float[n, 2] x) => (float[n, 2] y) { w = Constant<value = float[2, 2] {1, 0, 0, 1}>() y = MatMul(x, w) }"
    )
    for source in (product().SerializeToString(), "external.onnx", constant.SerializeToString()):
        assert answer(source, options) == [[10, 10]]
    assert options.intra_op_num_threads == 2


@either_library
def test_initializers_of_other_types(library):
    options, sevens = library.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.array([7, 7]))
    options.add_initializer("w", sevens)
    model = parse("g (float[n, 2] x) => (int64[2] y) { y = Neg(w) }", w=np.array([1, 1]))
    assert answer(model.SerializeToString(), options) == [-7, -7]
    with pytest.raises(gw.GraphweldError, match=r"'w' is FLOAT .* give INT64"):
        answer("external.onnx", options)


@either_library
def test_a_compiled_file_refuses_initializers_and_takes_sizes(library):
    gw.compile(product()).save("m.gweld")
    options = library.SessionOptions()
    options.add_free_dimension_override_by_name("n", 1)
    assert gw.InferenceSession("m.gweld", options).get_inputs()[0].shape == [1, 2]
    options.add_initializer("w", VALUE)
    with pytest.raises(gw.GraphweldError, match="no other initializers"):
        gw.InferenceSession("m.gweld", options)


@pytest.mark.parametrize(
    "supply",
    [
        lambda options: options.add_external_initializers(["w"], [VALUE]),
        lambda options: options.add_external_initializers_from_files_in_memory(["weights"], [FIVES], [16]),
    ],
)
def test_external_initializers_take_effect(supply, tmp_path):
    ours, theirs = gw.SessionOptions(), onnxruntime.SessionOptions()
    supply(ours)
    supply(theirs)
    assert answer("external.onnx", ours) == [[10, 10]]
    with pytest.warns(gw.GraphweldWarning, match=r"whole model.*graphweld\.SessionOptions"):
        assert answer("external.onnx", theirs) == [[10, 10]]
    (tmp_path / "weights").unlink()
    assert answer((tmp_path / "external.onnx").read_bytes(), ours) == [[10, 10]]


@either_library
@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_free_dimension_overrides(library, level):
    model = parse("g (float[a, b, c] x) => (float[a, b, c] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = library.SessionOptions()
    options.graph_optimization_level = getattr(library.GraphOptimizationLevel, level)
    options.add_free_dimension_override_by_name("a", 2)
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 3)
    assert gw.InferenceSession(model.SerializeToString(), options).get_inputs()[0].shape == [2, 3, "c"]


@either_library
def test_configuration_entries(library, tmp_path):
    options = library.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert answer((tmp_path / "external.onnx").read_bytes(), options) == [[1, 1]]
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    with pytest.warns(gw.GraphweldWarning, match="whole model.*gelu_approximation"):
        assert answer("external.onnx", options) == [[1, 1]]


def test_keywords(monkeypatch):
    assert gw.InferenceSession("external.onnx", disabled_optimizers=["ConstantFolding"]).get_inputs()
    with pytest.warns(gw.GraphweldWarning, match="no argument 'session_options', so it is ignored"):
        gw.InferenceSession("external.onnx", session_options=gw.SessionOptions())
    monkeypatch.undo()
    with pytest.raises(gw.GraphweldError, match="no argument 'session_options'"):
        gw.InferenceSession("external.onnx", session_options=gw.SessionOptions())


def test_a_run_with_an_adapter_goes_to_onnx_runtime():
    stored, adapter, options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    stored.set_parameters({"w": VALUE})
    stored.export_adapter("fives.onnx_adapter")
    adapter.Load("fives.onnx_adapter")
    session = gw.InferenceSession(product(", float[2, 2] w").SerializeToString())
    assert session.run(None, FEEDS, options)[0].tolist() == [[1, 1]]
    options.add_active_adapter(adapter)
    with pytest.warns(gw.GraphweldWarning, match="adapter"):
        assert session.run(None, FEEDS, options)[0].tolist() == [[10, 10]]


def test_terminate_stops_a_run_in_flight():
    options = gw.RunOptions()

    class Terminating:
        def __array__(self, dtype=None, copy=None):
            options.terminate = True
            return FEEDS["x"]

    session = gw.InferenceSession("external.onnx")
    with pytest.raises(gw.GraphweldError, match=r"stopped|cancelled"):
        session.run(None, {"x": Terminating()}, options)
    options.terminate = False
    assert session.run(None, FEEDS, options)[0].tolist() == [[1, 1]]
