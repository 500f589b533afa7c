"""Builds small models, and checks their gradients against finite differences."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

import graphweld as gw
from graphweld.graph.plain import to_op
from graphweld.operators import bind
from tests.peer import run_peer


def run_in_onnxruntime(model, feeds):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    results = run_peer(proto, feeds, optimize=True)
    return dict(zip((value.name for value in model.graph.outputs), results, strict=True))


def one_node_model(op_type, inputs, free, opset, outputs, attributes):
    """The node's outputs, each times an input `weight_N`, so that every element counts differently.

    Plain float arrays become graph inputs, and any other input is a constant. With `free`, no size is fixed.
    """
    names = ["" if value is None else f"input_{index}" for index, value in enumerate(inputs)]
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if type(value) is Variable}
    constants = [
        onnx.numpy_helper.from_array(np.asarray(value), name)
        for name, value in zip(names, inputs, strict=True)
        if name and name not in feeds
    ]
    node = helper.make_node(op_type, names, [f"result_{index}" for index in range(outputs)], **attributes)
    loose = ir.from_proto(node)
    ir.Graph([], [], nodes=[loose], opset_imports={"": opset})

    def forward(values):
        arrays = [values.get(name, value) for name, value in zip(names, inputs, strict=True)]
        with np.errstate(all="ignore"):
            return bind(to_op(loose))(*(None if value is None else np.asarray(value) for value in arrays))

    nodes, results, weights = [node], [], {}
    for index, result in enumerate(forward({})):
        if result.dtype.kind == "f":
            weights[index] = np.asarray(np.random.default_rng(index).standard_normal(result.shape), result.dtype)
            nodes.append(helper.make_node("Mul", [f"result_{index}", f"weight_{index}"], [f"output_{index}"]))
            results.append(port(f"output_{index}", result, free))
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    everything = feeds | {f"weight_{index}": weight for index, weight in weights.items()}
    ports = [port(name, value, free) for name, value in everything.items()]
    graph = helper.make_graph(nodes, op_type, ports, results, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return model, feeds, everything, lambda values: sum((forward(values)[i] * w).sum() for i, w in weights.items())


class Variable(np.ndarray):
    """An input to differentiate by."""


def variable(*shape, low=None, high=None, seed=0):
    generator = np.random.default_rng([seed, *shape])
    numbers = generator.standard_normal(shape) if low is None else generator.uniform(low, high, shape)
    return np.asarray(numbers, np.float32).view(Variable)


def port(name, array, free):
    shape = [f"{name}_{axis}" for axis in range(array.ndim)] if free else array.shape
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def finite_differences(loss, feeds, name, step=1e-6):
    wide = {key: value.astype(np.float64) for key, value in feeds.items()}
    slopes = np.empty(feeds[name].shape)
    for index in np.ndindex(slopes.shape):
        ends = []
        for shift in (step, -step):
            moved = wide[name].copy()
            moved[index] += shift
            ends.append(loss(wide | {name: moved}))
        slopes[index] = (ends[0] - ends[1]) / (2 * step)
    return slopes


def assert_gradients(op_type, *inputs, opset=21, outputs=1, also_free=True, **attributes):
    """With fixed sizes in ONNX Runtime, and with free sizes both there and in graphweld."""
    for free in (False, True) if also_free else (False,):
        model, feeds, everything, loss = one_node_model(op_type, inputs, free, opset, outputs, attributes)
        if not free:
            expected = {f"{name}_grad": finite_differences(loss, feeds, name) for name in feeds}
        derived = gw.grad(model, wrt=list(feeds))
        answers = [run_in_onnxruntime(derived, everything)]
        if free:
            answers.append(gw.compile(derived, backend=[], threads=1).run(everything))
        for answer in answers:
            for name, slopes in expected.items():
                assert (answer[name].dtype, answer[name].shape) == (np.float32, slopes.shape), name
                np.testing.assert_allclose(answer[name], slopes, rtol=1e-4, atol=1e-4, err_msg=name)
