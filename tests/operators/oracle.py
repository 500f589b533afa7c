"""Runs one operator on the host and in ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

from graphweld.operators import Op, bind
from graphweld.operators.versions import current
from tests.peer import run_peer


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def whole(dtype, *shape, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(info.min, info.max, shape, dtype, endpoint=True)


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def host(op_type, *inputs, opset=21, outputs=1, **attributes):
    """The inputs are made read-only, so an operator that writes to one fails."""
    frozen = [np.asarray(value).view() if isinstance(value, np.ndarray | np.generic) else value for value in inputs]
    for value in frozen:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
    plain = {name: tuple(value) if isinstance(value, list) else value for name, value in attributes.items()}
    with np.errstate(all="ignore"):
        return bind(current(Op(op_type, opset, plain, outputs)))(*frozen)


def peer(op_type, *inputs, opset=21, outputs=1, **attributes):
    names = ["" if value is None else f"input_{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    results = [f"output_{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return run_peer(model, feeds, optimize=True)


def assert_agrees(op_type, *inputs, tolerance=2e-5, **settings):
    for got, expected in zip(host(op_type, *inputs, **settings), peer(op_type, *inputs, **settings), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, expected)
