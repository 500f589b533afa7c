import numpy as np
import onnxruntime
import pytest

import graphweld as gw
from tests.runtime.models import floats, parse

MODEL = parse("g (float[n] x) => (float[n] a, float[n] b) { a = Neg(x)  b = Abs(x) }").SerializeToString()
either_library = pytest.mark.parametrize("library", [gw, onnxruntime])


@either_library
def test_values_are_read_and_written_where_they_lie(library):
    session, x, a = gw.InferenceSession(MODEL), floats(3), np.zeros(3, "f4")
    given = library.OrtValue.ortvalue_from_numpy(x)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", given)
    binding.bind_output("b")
    binding.bind_ortvalue_output("a", library.OrtValue.ortvalue_from_numpy(a))
    for seed in 1, 2:
        given.update_inplace(floats(3, seed=seed))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(a, -floats(3, seed=seed))
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [np.abs(a), a])
    assert binding.get_outputs()[1].data_ptr() == a.ctypes.data


@pytest.mark.parametrize("element_type", [np.float32, 1])
@pytest.mark.parametrize("size", [0, 3])
def test_pointers(element_type, size):
    session, x, a = gw.InferenceSession(MODEL), floats(size), np.ones(size, "f4")
    binding = gw.IOBinding(session)
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("a", "cpu", 0, element_type, a.shape, a.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(a, -x)


def test_mistakes():
    session, small = gw.InferenceSession(MODEL), np.zeros(2, "f4")
    binding = session.io_binding()
    binding.bind_cpu_input("x", floats(3))
    with pytest.raises(RuntimeError, match="at least one output"):
        session.run_with_iobinding(binding)
    with pytest.raises(gw.GraphweldError, match="no input 'y'"):
        binding.bind_cpu_input("y", floats(3))
    with pytest.raises(gw.GraphweldError, match="'cuda'"):
        binding.bind_output("a", "cuda")
    with pytest.raises(gw.GraphweldError, match="address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, [3], 0)
    binding.bind_output("a", "cpu", 0, np.float32, [2], small.ctypes.data)
    with pytest.raises(gw.GraphweldError, match=r"'a' is float32 \(3,\), but float32 \(2,\) is bound"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("array", [floats(2, 3), np.array([True]), np.array(7), np.zeros((0, 2), "f2")])
def test_a_value_describes_itself_as_onnx_runtime_does(array):
    ours, theirs = (library.OrtValue.ortvalue_from_numpy(array) for library in (gw, onnxruntime))
    for method in ("shape", "data_type", "element_type", "tensor_size_in_bytes", "device_name", "is_tensor"):
        assert getattr(ours, method)() == getattr(theirs, method)()


@either_library
def test_run_with_values(library):
    session, feeds = gw.InferenceSession(MODEL), {"x": library.OrtValue.ortvalue_from_numpy(floats(3))}
    np.testing.assert_array_equal(session.run_with_ort_values(["a"], feeds)[0].numpy(), -floats(3))
    np.testing.assert_array_equal(session.run(["a"], feeds)[0], -floats(3))


def test_after_the_swap_onnx_runtime_s_own_class_binds_either_session(monkeypatch):
    theirs = onnxruntime.InferenceSession(MODEL)
    monkeypatch.setattr(onnxruntime, "InferenceSession", gw.InferenceSession)
    for session in onnxruntime.InferenceSession(MODEL), theirs:
        binding = onnxruntime.IOBinding(session)
        binding.bind_cpu_input("x", floats(3))
        binding.bind_output("a")
        session.run_with_iobinding(binding)
        (result,) = binding.get_outputs()
        assert isinstance(result, onnxruntime.OrtValue)
        np.testing.assert_array_equal(result.numpy(), -floats(3))
