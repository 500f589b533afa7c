import numpy as np
import pytest

from tests.kernels.support import check

ZERO_POINTS = [np.uint8(0), np.uint8(128), np.uint8(77), np.int8(-128), np.int8(3)]


def around_ties(scale):
    ties = ((np.arange(-260, 260) + 0.5) * scale).astype(np.float32)
    near = (ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None]).view(np.float32)
    return np.append(near, np.float32([0, 1e30, -1e30, np.inf, -np.inf]))


@pytest.mark.parametrize("zero_point", ZERO_POINTS, ids=str)
def test_ties_round_as_the_division_does(isa, zero_point):
    for scale in np.float32([0.25, 0.1, 3, 14, 1e-25, *np.random.default_rng(0).lognormal(-3, 3, 6)]):
        constants = {"s": scale, "z": zero_point}
        check("n = Neg(x)  y = QuantizeLinear(n, s, z)", {"x": around_ties(scale)}, constants, kernel="elementwise")


@pytest.mark.parametrize("zero_point", ZERO_POINTS, ids=str)
def test_ties_after_an_exact_product(zero_point):
    x, weights = np.random.default_rng(0).integers(-9, 10, (2, 64, 64)).astype(np.float32)
    constants = {"w": weights, "s": np.float32(14), "z": zero_point}
    check("p = MatMul(x, w)  y = QuantizeLinear(p, s, z)", {"x": x}, constants, kernel="dense")
