import numpy as np
import pytest

import graphweld as gw
from tests.backends.cpu.encoders import encoder, feeds
from tests.graph.support import assert_close, parse
from tests.partitioner.support import rule
from tests.peer import run_peer
from tests.small_models import normal


def watching(selector, compute, shapes, row_wise=True):
    def create_kernel(self, group):
        return lambda *arrays: shapes.append([array.shape for array in arrays]) or compute(*arrays)

    return rule(lambda: selector, create_kernel=create_kernel, row_wise=row_wise)


def add_norm(a, b, gain):
    centered = a + b - (a + b).mean(-1, keepdims=True)
    return centered / np.sqrt(centered.var(-1, keepdims=True) + np.float32(1e-5)) * gain


@pytest.mark.parametrize(("row_wise", "expected"), [(True, [(1, 16, 8), (3, 1, 8)]), (False, [(3, 12, 8)] * 2)])
def test_a_norm_gets_the_real_tokens_and_then_the_rows_that_are_read(row_wise, expected):
    model, shapes = encoder("y = Gather<axis=1>(h2, first)"), []
    batch = feeds("111000000000", "100000000000", "111111000000")
    mine = watching(gw.Chain("Add", "LayerNormalization"), add_norm, shapes, row_wise)
    assert_close(gw.compile(model, [mine, "cpu"]).run(batch).values(), run_peer(model, batch), 1e-4)
    assert [given[0] for given in shapes] == expected


def test_a_dense_layer_is_packed_and_keeps_its_weights():
    model, shapes = encoder("y = Gather<axis=1>(h2, first)"), []
    batch = feeds("111000000000", "100000000000", "111111000000")
    mine = watching(
        gw.Chain(gw.Step("MatMul", where=lambda node: gw.rules.is_constant(node.inputs[1]))), np.matmul, shapes
    )
    assert_close(gw.compile(model, [mine, "cpu"]).run(batch).values(), run_peer(model, batch), 1e-4)
    assert {tuple(given) for given in shapes} == {((1, 16, 8), (8, 8)), ((3, 1, 8), (8, 8))}


@pytest.mark.parametrize(
    ("operator", "operand", "compute", "expected"),
    [
        ("MatMul(m, c)", normal(8, 8), np.matmul, [(1, 8), (8, 8)]),
        ("Add(m, c)", normal(8, 8), np.add, [(1, 8), (1, 8)]),
        ("CumSum(m, c)", 0, np.cumsum, [(8, 8), ()]),
    ],
)
def test_the_body_tells_weights_from_rows(operator, operand, compute, expected):
    body = f"m = Gemm(x, w)  n = {operator}  y = Gather(n, row)"
    model, shapes = parse(f"(float[8,8] x) => (y) {{ {body} }}", w=normal(8, 8), c=operand, row=3), []
    mine = watching(gw.Chain(operator.partition("(")[0]), compute, shapes)
    batch = {"x": normal(8, 8)}
    assert_close(gw.compile(model, [mine, "cpu"]).run(batch).values(), run_peer(model, batch), 1e-4)
    assert shapes == [expected]
