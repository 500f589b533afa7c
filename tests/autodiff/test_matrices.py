import numpy as np
import pytest

import graphweld as gw
from tests.autodiff.checking import assert_gradients, variable
from tests.autodiff.test_model import parse
from tests.operators.oracle import normal


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3), (3, 4)),
        ((2, 2, 3), (3, 4)),
        ((3,), (3, 4)),
        ((3,), (3,)),
        ((2, 2, 3), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 1, 2, 3), (3, 3, 1)),
        ((1, 3), (2, 3, 4)),
    ],
)
def test_matmul(left, right):
    assert_gradients("MatMul", variable(*left), variable(*right, seed=1))


@pytest.mark.parametrize("turn_left", [0, 1])
@pytest.mark.parametrize("turn_right", [0, 1])
def test_gemm(turn_left, turn_right):
    left, right = variable(*(3, 2) if turn_left else (2, 3)), variable(*(4, 3) if turn_right else (3, 4))
    assert_gradients("Gemm", left, right, variable(4), transA=turn_left, transB=turn_right, alpha=0.5, beta=2.0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bkj->bki", [(2, 2, 3), (2, 4, 3)]),
        ("...ij,...j", [(2, 2, 3), (1, 3)]),
        ("ii", [(3, 3)]),
        ("iji,j->i", [(2, 3, 2), (3,)]),
        ("ij,j,k->k", [(2, 3), (3,), (4,)]),
    ],
)
def test_einsum(equation, shapes):
    assert_gradients("Einsum", *(variable(*shape) for shape in shapes), equation=equation)


def test_a_gemm_takes_a_vector_for_one_row():
    model = parse("(float[3] x, float[2,3] w) => (float[1,2] y) { p = Gemm<transB=1>(x, w)  y = Mul(p, p) }")
    x, w = normal(3), normal(2, 3)
    results = gw.compile(gw.grad(model, ["x", "w"])).run({"x": x, "w": w})
    for got, right in zip(results.values(), ((w @ x)[None] ** 2, 2 * w @ x @ w, 2 * np.outer(w @ x, x)), strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-5, strict=True)
