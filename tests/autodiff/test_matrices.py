import pytest

from tests.autodiff.checking import assert_gradients, variable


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
