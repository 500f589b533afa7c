import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal, whole
from tests.operators.oracle import host


def random_pool(seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel, strides, dilations = (random.integers(1, high, rank).tolist() for high in (5, 4, 3))
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "ceil_mode": seed // 3 % 2}
    attributes["pads"] = random.integers(0, 4, 2 * rank).tolist()
    return (1 + seed % 2, int(random.choice([1, 3, 17, 70, 150])), *random.integers(7, 14, rank).tolist()), attributes


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_windows_match_the_host(op_type, seed):
    shape, attributes = random_pool(seed)
    if op_type == "AveragePool":
        attributes["count_include_pad"] = seed // 6
    net, x = Net(), normal(*shape)
    net.add(op_type, net.channels_last(x) if seed % 4 else net.input(x), **attributes)
    net.check("pool", host(op_type, x, **attributes)[0])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_bytes_are_pooled_exactly(dtype):
    net, x, attributes = Net(), whole(dtype, 2, 333, 9, 11), {"kernel_shape": [3, 2], "pads": [1, 1, 1, 0]}
    net.add("MaxPool", net.input(x), **attributes)
    np.testing.assert_array_equal(net.run("pool"), net.expected())


def test_a_nan_spreads_to_its_own_windows_only():
    net, x = Net(), normal(1, 5, 9, 9)
    x[0, 2, 4, 4] = np.nan
    net.add("MaxPool", net.input(x), kernel_shape=[3, 3])
    net.check("pool", host("MaxPool", x, kernel_shape=[3, 3])[0])


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, -7), (np.uint8, 200)])
def test_conversions_join_the_pool(dtype, zero_point):
    net = Net()
    x = net.add("DequantizeLinear", net.input(whole(dtype, 2, 37, 9, 8)), np.float32(0.1), dtype(zero_point))
    x = net.add("AveragePool", x, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1)
    net.add("QuantizeLinear", x, np.float32(0.0731), dtype(zero_point))
    net.check("pool")
