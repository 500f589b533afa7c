import numpy as np
import pytest

from graphweld.kernels.products import winograd
from tests.kernels.support import check, kernels_of
from tests.operators.oracle import normal

CASES = {
    "pointwise": ("", (70, 130, 1, 1), [(2, 130, 5, 3)]),
    "stem": ("<strides=[2,2], pads=[3,3,3,3]>", (64, 3, 7, 7), [(1, 3, 30, 23), (2, 3, 2, 1), (2, 3, 1, 1)]),
    "strided pointwise": ("<strides=[2,3]>", (20, 33, 1, 1), [(2, 33, 7, 8)]),
    "dilated": ("<dilations=[2,3], pads=[0,4,5,1]>", (9, 17, 3, 2), [(1, 17, 9, 11)]),
    "grouped": ('<group=3, auto_pad="SAME_LOWER">', (54, 20, 2, 4), [(2, 60, 6, 5)]),
    "one axis": ("<pads=[2,6], strides=[2]>", (21, 5, 5), [(3, 5, 40)]),
    "three axes": ("<pads=[1,0,1,1,2,0]>", (6, 4, 3, 2, 3), [(2, 4, 4, 5, 6)]),
}


@pytest.mark.parametrize("case", CASES)
def test_convolution_with_bias_and_activation(isa, case):
    attributes, weights, shapes = CASES[case]
    feeds, constants = [{"x": normal(*shape)} for shape in shapes], {"w": normal(*weights), "b": normal(weights[0])}
    session = check(f"c = Conv{attributes}(x, w, b)  y = Relu(c)", feeds, constants, kernel="convolution")
    assert len(kernels_of(session)) == 1


@pytest.mark.parametrize(("channels", "filters"), [(32, 48), (128, 80)])
@pytest.mark.parametrize("side", [2, 4])
def test_winograd_on_ragged_edges(isa, monkeypatch, channels, filters, side):
    monkeypatch.setattr(winograd, "_best_side", lambda *_: side)
    shapes = [(1, 1, 3), (2, 7, 10), (1, 37, 30)]
    feeds = [{"x": normal(n, channels, h, w), "r": normal(n, filters, h + 1, w - 1)} for n, h, w in shapes]
    constants = {"w": normal(filters, channels, 3, 3), "b": normal(filters)}
    body = "c = Conv<pads=[1,0,2,1]>(x, w, b)  s = Add(c, r)  y = Relu(s)"
    check(body, feeds, constants, kernel=f"F({side}x{side})", tolerance=2e-5)


def test_winograd_can_be_switched_off():
    feeds, constants = {"x": normal(1, 32, 9, 9)}, {"w": normal(32, 32, 3, 3)}
    check("y = Conv(x, w)", feeds, constants, kernel="convolution", disable=["winograd"])


@pytest.mark.parametrize(("operator", "shape"), [("Conv", (40, 17, 3, 3)), ("ConvTranspose", (34, 20, 3, 3))])
def test_8_bit_weights_with_a_zero_point_in_groups(operator, shape):
    random = np.random.default_rng(0)
    x, weights = random.integers(0, 256, (2, 34, 6, 7), np.uint8), random.integers(0, 256, shape, np.uint8)
    constants = {"s": np.float32(0.1), "z": np.uint8(77), "w": weights, "wz": np.uint8(100)}
    body = (
        f"d = DequantizeLinear(x, s, z)  f = DequantizeLinear(w, s, wz)  y = {operator}<group=2, pads=[1,1,1,1]>(d, f)"
    )
    check(body, {"x": x}, constants, kernel="convolution")


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_8_bit_padding_holds_the_zero_point(isa, dtype):
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (2, 5, 6, 7)).astype(dtype)
    weights = random.integers(-127, 128, (18, 5, 3, 3)).astype(np.int8)
    constants = {"s": np.float32(0.1), "z": dtype(77), "w": weights, "ws": np.abs(normal(18)), "b": normal(18)}
    body = "d = DequantizeLinear(x, s, z)  f = DequantizeLinear<axis=0>(w, ws)  y = Conv<pads=[1,1,1,1]>(d, f, b)"
    assert len(kernels_of(check(body, {"x": x}, constants, kernel="convolution"))) == 1
