import pytest

import graphweld as gw
from graphweld.graph.shapes import infer_shapes
from graphweld.report.arithmetic import count_bytes, count_operations
from tests.small_models import parse


def graph_of(text):
    infer_shapes(model := gw.load(parse(text)))
    return model.graph


@pytest.mark.parametrize(
    ("x", "w", "call", "multiply_adds"),
    [
        ("2, 3, 5", "5, 7", "MatMul", 2 * 3 * 5 * 7),
        ("5, 3", "7, 5", "Gemm <transA = 1, transB = 1>", 3 * 5 * 7),
        ("1, 4, 6, 6", "8, 2, 3, 3", "Conv <group = 2>", 8 * 4 * 4 * 2 * 9),
        ("1, 4, 6, 6", "4, 2, 3, 3", "ConvTranspose <strides = [2, 2]>", 4 * 6 * 6 * 2 * 9),
        ("n, 5", "5, 7", "MatMul", 0),
        ("5", "5", "Add", 0),
    ],
)
def test_operations(x, w, call, multiply_adds):
    (node,) = graph_of(f"g (float[{x}] x, float[{w}] w) => (float[] y) {{ y = {call} (x, w) }}")
    assert count_operations(node) == 2 * multiply_adds


def test_a_fused_value_is_not_traffic():
    graph = graph_of("g (float[10] x) => (float[10] y) { a = Abs(x) y = Add(a, x) }")
    assert (count_bytes(list(graph)), count_bytes([graph[1]])) == (80, 120)
