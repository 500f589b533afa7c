import ctypes

import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels import native
from tests.partitioner.support import rule, vectors

X = np.arange(4, dtype=np.float32)


def plugged(kernel, **members):
    return rule(lambda: gw.Chain("Neg"), create_kernel=lambda self, group: kernel, **members)


def run(model, backend):
    session = gw.compile(model, backend=backend, threads=1)
    return session.run({"x": X})["y"].tolist(), [step.tier for step in session.placement()].count("plugin")


def test_a_kernel_stays_with_a_partitioned_model():
    parted = gw.partition(vectors("a = Abs(x) b = Neg(a) y = Abs(b)"), plugged(lambda x: x + 1))
    assert run(parted, "cpu") == ([1, 2, 3, 4], 1)


def test_a_saved_group_gets_its_kernel_back_only_from_the_same_kind(tmp_path):
    path = tmp_path / "m.onnx"
    gw.save(gw.partition(vectors("y = Neg(x)"), plugged(lambda x: x + 1)), path)
    assert run(path, [plugged(lambda x: x + 2), "cpu"]) == ([2, 3, 4, 5], 1)
    assert run(path, [plugged(lambda x: x + 2, kind="Rule:2"), "cpu"]) == ([0, -1, -2, -3], 0)
    assert run(path, "cpu") == ([0, -1, -2, -3], 0)


def test_the_body_runs_if_the_property_offers_no_kernel():
    assert run(vectors("y = Neg(x)"), plugged(None)) == ([0, -1, -2, -3], 0)


def test_a_kernel_may_use_its_buffer_again():
    buffer = np.empty(4, np.float32)
    model = vectors("a = Neg(x) b = Neg(a) y = Sub(b, a)")
    assert run(model, plugged(lambda x: np.add(x, 1, out=buffer))) == ([1, 1, 1, 1], 2)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: np.negative(x, out=x), "read-only"),
        (lambda x: (x, x), "2 results for 1 outputs"),
        (lambda x: None, "returned None"),
        (lambda x: x.astype(np.float64), "float64"),
        (lambda x: x[:2], r"shape \(2,\)"),
        (7, "must return a Python callable"),
    ],
)
def test_a_faulty_kernel_is_named(kernel, message):
    with pytest.raises(gw.GraphweldError, match=f"property 'Rule'.*{message}") as caught:
        run(vectors("y = Neg(x)"), plugged(kernel))
    assert "Rule_group" in str(caught.value)


def floats_at(address, count):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), (count,))


@native._Signature
def scaled_sum(inputs, input_count, outputs, output_count, context):
    if (input_count, output_count, inputs[0].rank, inputs[0].type, outputs[0].rank) != (1, 1, 1, 1, 0):
        return 5
    floats_at(outputs[0].data, 1)[0] = floats_at(inputs[0].data, inputs[0].shape[0]).sum() * floats_at(context, 1)[0]
    return 0


@pytest.mark.parametrize(
    "function", [scaled_sum, ctypes.cast(scaled_sum, ctypes.c_void_p).value], ids=["pointer", "address"]
)
def test_a_native_kernel_gets_dense_tensors_and_its_context(function):
    kernel = gw.NativeKernel(function, lambda x: [((), x.dtype)], context=np.array([10], np.float32))
    assert kernel(X[1::2]) == [40]
    with pytest.raises(gw.GraphweldError, match="status 5"):
        kernel(X.astype(np.int32))


@pytest.mark.parametrize("arguments", [{"function": 0}, {"function": print}, {"function": scaled_sum, "abi": 2}])
def test_a_native_kernel_refuses_what_it_cannot_call(arguments):
    with pytest.raises(gw.GraphweldError, match="native kernel"):
        gw.NativeKernel(**arguments)
