import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, normal, peer, whole

SCALE = np.float32(0.02)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(("shape", "settings"), [((), {}), ((5,), {"axis": -1}), ((3, 3), {"block_size": 2})])
def test_quantize_and_back(dtype, shape, settings):
    scale, zero_point = np.abs(normal(*shape)) / 50 + SCALE, whole(dtype, *shape) // dtype(2)
    assert_agrees("QuantizeLinear", 3 * normal(3, 5), scale, zero_point, **settings)
    assert_agrees("DequantizeLinear", whole(dtype, 3, 5), scale, zero_point, **settings)


def test_halves_round_to_even_before_the_zero_point_is_added():
    assert host("QuantizeLinear", floats(0.5, 1.5, 2.5), np.float32(1), np.uint8(1))[0].tolist() == [1, 3, 3]


@pytest.mark.parametrize("x", [normal(4, 9), np.abs(normal(7)), -np.abs(normal(7)), floats(0, 0)])
def test_dynamic_quantization(x):
    assert_agrees("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize("depth", [7, 5000])
def test_integer_products_are_exact(depth):
    left, right, zero = whole(np.uint8, 2, 3, depth) | 128, whole(np.int8, depth, 4) // 2 + 64, whole(np.int8, 4)
    expected = (left.astype(np.int64) - 3) @ (right.astype(np.int64) - zero)
    (got,) = host("MatMulInteger", left, right, np.uint8(3), zero)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, expected)


def test_integer_convolution_pads_with_the_zero_point():
    x, weights = whole(np.uint8, 1, 4, 5, 5), whole(np.uint8, 6, 2, 3, 3)
    assert_agrees("ConvInteger", x, weights, np.uint8(100), np.uint8(7), group=2, pads=[1] * 4)


def test_quantized_layers_are_within_one_step():
    result = np.float32(0.4), np.uint8(120)
    x, weights = (whole(np.uint8, 1, 4, 5, 5), SCALE, np.uint8(128)), whole(np.uint8, 5, 4, 3, 3)
    per_channel = floats(1, 2, 3, 4, 5) / 100, np.full(5, 128, np.uint8)
    for op_type, inputs in [
        ("QLinearConv", (*x, weights, *per_channel, *result, whole(np.int16, 5).astype(np.int32))),
        ("QLinearMatMul", (*x, whole(np.uint8, 5, 5), *per_channel, *result)),
    ]:
        (got,), (expected,) = host(op_type, *inputs), peer(op_type, *inputs)
        assert got.dtype == expected.dtype and np.ptp(expected) > 20
        assert np.abs(got.astype(int) - expected).max() <= 1


def test_a_scale_for_another_axis_is_refused():
    with pytest.raises(ValueError, match=r"must have shape \(5,\)"):
        host("QuantizeLinear", normal(3, 5), floats(1, 2, 3))
