"""Compiles one node, and compares it with ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper

import graphweld as gw
from tests.peer import run_peer

ML = "ai.onnx.ml"


def strings(*texts):
    return np.array(texts, object)


def node_model(op_type, inputs, outputs=1, domain=ML, version=3, **attributes):
    """An input is an array, whose first axis is left free, or a type and a value."""
    declared, feeds = [], {}
    for index, given in enumerate(inputs):
        kind, value = given if isinstance(given, tuple) else (None, given)
        if kind is None:
            shape = [f"rows{index}", *value.shape[1:]][: value.ndim]
            kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
        declared.append(helper.make_value_info(f"x{index}", kind))
        feeds[f"x{index}"] = value
    plain = {
        name: onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    node = helper.make_node(
        op_type, list(feeds), [f"y{index}" for index in range(outputs)], "it", None, domain, **plain
    )
    graph = helper.make_graph([node], "case", declared, [onnx.ValueInfoProto(name=name) for name in node.output])
    imports = [helper.make_opsetid(*item) for item in {"": 20, ML: version, "com.microsoft": 1}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run(model, feeds):
    """Every result must be of the type and the shape that were inferred."""
    session = gw.compile(model)
    assert {step.tier for step in session.placement()}.isdisjoint({"reference", "delegate"})
    results = list(session.run(feeds).values())
    for port, result in zip(session.outputs, results, strict=True):
        if not port.containers:
            assert (port.dtype, len(port.shape)) == (result.dtype, result.ndim)
            assert all(axis == size for axis, size in zip(port.shape, result.shape, strict=True) if type(axis) is int)
    return results


def assert_same(results, expected, tolerance=2e-5):
    for result, right in zip(results, expected, strict=True):
        if isinstance(right, list):
            assert [list(row) for row in result] == [list(row) for row in right]
            result, right = (np.array([list(row.values()) for row in rows]) for rows in (result, right))
        if right.dtype.kind == "f":
            np.testing.assert_allclose(result, right, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, right, strict=True)


def answer(*arguments, **options):
    return run(*node_model(*arguments, **options))


def check(*arguments, tolerance=2e-5, **options):
    model, feeds = node_model(*arguments, **options)
    assert_same(run(model, feeds), run_peer(model, feeds), tolerance)
