import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, host, normal


@pytest.mark.parametrize(
    ("left", "right"),
    [((4,), (4,)), ((2, 3, 4), (4, 5)), ((4,), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 2)), ((2, 0, 4), (4, 3))],
)
def test_matmul_broadcasts(left, right):
    assert_agrees("MatMul", normal(*left), normal(*right))


def test_gemm_reads_every_attribute():
    assert_agrees("Gemm", normal(4, 3), normal(5, 4), normal(3, 1), transA=1, transB=1, alpha=0.5, beta=2.0)


@pytest.mark.parametrize("equation", ["bij, bkj -> bik", "...ij,...kj", "bij,bij->"])
def test_einsum(equation):
    assert_agrees("Einsum", normal(3, 20, 30), normal(3, 20, 30, seed=1), equation=equation, tolerance=1e-4)


def test_half_precision_sums_in_single():
    ones = np.ones((1, 4096), np.float16)
    assert host("MatMul", ones, ones.T)[0].tolist() == [[4096]]


def test_misfits_are_refused():
    with pytest.raises(ValueError, match="cannot be multiplied"):
        host("MatMul", normal(2, 3), normal(4, 2))
    with pytest.raises(ValueError, match="bias"):
        host("Gemm", normal(1, 3), normal(3, 2), normal(4, 2))
