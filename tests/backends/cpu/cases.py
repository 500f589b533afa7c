"""Small graphs in ONNX's text form, and one check that the cpu backend keeps their answers."""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

import graphweld as gw
from graphweld.graph.dependence import shape_derived
from graphweld.graph.groups import find_group, operators_in
from graphweld.runtime.compiler import optimize
from tests.peer import run_peer

VIEWS = {"Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
# The sizes that symbolic axes have in the feeds.
SIZES = {"B": 2, "S": 5, "T": 7}
NORM = "float[8] kg, float[8] kb, float[8] km, float[8] kpv"


@dataclass
class Outcome:
    """`steps` are the groups and lone nodes, without views and shape arithmetic, as in "conv: Conv Relu"."""

    model: ir.Model
    steps: list[str]
    reasons: list[str]

    def nodes(self, op_type):
        return [node for node in self.model.graph if node.op_type == op_type]

    def declined(self, words):
        return any(words in reason for reason in self.reasons)


def build(inputs, body, outputs="y", opset=20):
    """Return a model and its feeds.

    An input whose name starts with k is a seeded constant, and with kp a positive one. In the body, #0.5 is a float
    constant, #[1,2] an int64 vector and #i3 an int64 scalar. Each node is named after its first output, in capitals.
    """
    constants = {}

    def name_of(match):
        text = match[1]
        if text.startswith("["):
            array = np.array([int(item) for item in text[1:-1].split(",")], np.int64)
        else:
            array = (
                np.array(int(text[1:]), np.int64)
                if re.fullmatch(r"i-?\d+", text)
                else np.array(float(text), np.float32)
            )
        return constants.setdefault(text, onnx.numpy_helper.from_array(array, f"number{len(constants)}")).name

    body = re.sub(r"#(\[[^\]]*\]|[-+.\w]+)", name_of, body)
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    model = onnx.parser.parse_model(f"{header} case ({inputs}) => ({outputs}) {{ {body} }}")
    graph, rng, feeds = model.graph, np.random.default_rng(7), {}
    graph.initializer.extend(constants.values())
    for node in graph.node:
        node.name = node.output[0].upper()
    for value in list(graph.input):
        kind = value.type.tensor_type
        data = rng.standard_normal([SIZES.get(size.dim_param, size.dim_value) for size in kind.shape.dim])
        data = np.abs(data) + 0.5 if value.name.startswith("kp") else data
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        data = np.asarray(data > -0.5 if dtype.kind == "b" else data * 2 if dtype.kind == "i" else data).astype(dtype)
        if value.name.startswith("k"):
            graph.input.remove(value)
            graph.initializer.append(onnx.numpy_helper.from_array(data, value.name))
        else:
            feeds[value.name] = data
    return model, feeds


def declare_outputs(model, arrays):
    for value, array in zip(model.graph.output, arrays, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * array.ndim))


def assert_same(got, expected):
    for position, (array, right) in enumerate(zip(got, expected, strict=True)):
        assert (array.shape, array.dtype) == (right.shape, right.dtype), f"output {position}"
        if right.dtype.kind == "f":
            peak = np.abs(right[np.isfinite(right)]).max(initial=1)
            np.testing.assert_allclose(array, right, rtol=0, atol=1e-4 * peak, err_msg=f"output {position}")
        else:
            np.testing.assert_array_equal(array, right, err_msg=f"output {position}")


def steps_of(model, graph):
    arithmetic, steps = shape_derived(graph), []
    for node in graph:
        if group := find_group(model, node):
            steps.append(f"{group.property}: {' '.join(inner.op_type for inner in operators_in(model, node))}")
        elif node.op_type not in VIEWS and node.outputs[0] not in arithmetic:
            steps.append(node.op_type)
    return steps


def fuse(inputs, body, outputs="y", opset=20, disable=(), training=False, run=True):
    """Partition a case. The result must be valid ONNX with the same answers, in ONNX Runtime and in graphweld."""
    model, feeds = build(inputs, body, outputs, opset)
    if run:
        expected = run_peer(model, feeds)
        declare_outputs(model, expected)
    parted, decisions = optimize(model, "cpu", training, ["static_shape", *disable])
    if run:
        proto = ir.to_proto(parted)
        onnx.checker.check_model(proto, full_check=True)
        assert_same(run_peer(proto, feeds), expected)
        assert_same(gw.compile(model, threads=1, disable=disable).run(feeds).values(), expected)
    reasons = [f"{decision.property}: {decision.reason}" for decision in decisions if not decision.taken]
    return Outcome(parted, steps_of(parted, parted.graph), reasons)
