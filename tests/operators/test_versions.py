import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.graph.support import assert_close, parse

X = np.arange(-5, 7, dtype=np.float32).reshape(1, 2, 2, 3)
PAIR = np.array([2, 3], np.float32)
BY_CHANNEL = PAIR.reshape(2, 1, 1)


def model_of(opset, nodes, result="float[]"):
    graph = f"(float[1, 2, 2, 3] x) => ({result} y) {{ {nodes} }}"
    return parse(graph, opset, pair=PAIR, two=np.float32(2), three=np.float32(3))


# ONNX Runtime runs nothing older than opset 7, so these answers come from the operators' texts.
@pytest.mark.parametrize(
    ("opset", "nodes", "expected"),
    [
        (1, 'whole = Cast<to = "INT32">(x)  y = Cast<to = "FLOAT">(whole)', X),
        (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = Pad<paddings = [0, 0, 0, 1, 0, 0, 0, 1]>(x)", np.pad(X, [(0, 0)] * 3 + [(1, 1)])),
        (1, "y = Reshape<shape = [0, -1]>(x)", X.reshape(1, -1)),
        (1, "y = Tile(x, two, three)", np.tile(X, 2)),
        (1, "y = Upsample<height_scale = 2.0, width_scale = 1.0>(x)", X.repeat(2, 2)),
        (6, "y = Mul<broadcast = 1, axis = 1>(x, pair)", X * BY_CHANNEL),
        (6, "y = PRelu(x, pair)", np.where(X < 0, X * BY_CHANNEL, X)),
        (6, "y = Clip<min = -1.0>(x)", np.maximum(X, -1)),
        (9, "kept, y = Dropout(x)", np.ones_like(X)),
        # Nodes that differ only in an attribute that became an input are not the same.
        (11, "a = ReduceMax<axes = [1]>(x)  b = ReduceMax<axes = [2]>(x)  y = Sub(a, b)", X[:, 1:] - X[:, :, 1:]),
        (18, "y = ReduceMax<axes = [1]>(x)", X[:, 1:]),
    ],
)
def test_old_forms_run_as_they_are_defined(opset, nodes, expected):
    assert_close([gw.compile(model_of(opset, nodes)).run({"x": X})["y"]], [expected])


def test_partition_leaves_old_nodes_as_they_are_written():
    model = gw.partition(
        model_of(9, "cut = Slice<starts = [1], ends = [2], axes = [1]>(x)  y = Clip<max = 2.0>(cut)"), "cpu"
    )
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    nodes = [node for graph in graphs for node in graph if node.domain == ""]
    assert model.opset_imports[""] == 9
    assert {node.op_type: len(node.inputs) for node in nodes} == {"Slice": 1, "Clip": 1}


def test_an_attribute_that_cannot_be_an_input_is_named():
    model = model_of(11, "y = Unsqueeze<axes = [0]>(x)")
    model.graph.node(0).attributes.add(ir.AttrString("axes", "first"))
    with pytest.raises(gw.GraphweldError, match="axes"):
        gw.compile(model)
