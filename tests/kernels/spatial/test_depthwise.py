import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal, whole


@pytest.mark.parametrize(
    ("shape", "kernel", "attributes"),
    [
        ((2, 37, 13, 17), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 37, 2, 1), (3, 3), {"pads": [4, 1, 0, 9]}),
        ((1, 96, 29, 30), (3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 3, 19, 11), (5, 5), {"pads": [2, 2, 2, 2], "dilations": [3, 2]}),
        ((1, 40, 777), (4,), {"pads": [3, 0]}),
        ((2, 18, 130), (51,), {"pads": [25, 25], "strides": [3]}),
        ((2, 21, 5, 6, 9), (2, 3, 2), {"pads": [1, 0, 1, 1, 2, 0], "strides": [2, 1, 1]}),
    ],
)
def test_depthwise_windows(shape, kernel, attributes):
    net, channels = Net(), shape[1]
    net.add(
        "Conv", net.input(normal(*shape)), normal(channels, 1, *kernel), normal(channels), group=channels, **attributes
    )
    net.check("depthwise")


@pytest.mark.parametrize(("groups", "channels", "filters"), [(7, 1, 3), (9, 2, 2), (11, 4, 4), (3, 4, 8)])
def test_narrow_groups_and_multipliers(groups, channels, filters):
    net, weights = Net(), normal(groups * filters, channels, 3, 3)
    net.add("Conv", net.channels_last(normal(2, groups * channels, 9, 10)), weights, group=groups, pads=[1, 1, 1, 1])
    net.check("depthwise" if channels == 1 else "narrow-group")


def test_an_infinity_stays_in_its_group():
    net, x = Net(), normal(1, 44, 9, 10)
    x[0, 5, 4, 4] = np.inf
    net.add("Conv", net.input(x), normal(44, 4, 3, 3), group=11, pads=[1, 1, 1, 1])
    assert np.flatnonzero(~np.isfinite(net.run("narrow-group")).all((0, 2, 3))).tolist() == [4, 5, 6, 7]


def test_the_epilogue_reads_a_residual_and_a_slope():
    net = Net(pinned=True)
    x = net.input(normal(2, 20, 8, 16))
    y = net.add("Conv", x, normal(20, 1, 3, 3), normal(20), group=20, pads=[1, 1, 1, 1])
    net.add("PRelu", net.add("Add", y, x), normal(20, 1, 1))
    net.check("depthwise")


@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 131), (np.int8, -20)])
def test_eight_bits_pad_with_their_zero_point(dtype, zero_point):
    net, scales = Net(), np.abs(normal(27)) / 100 + np.float32(0.001)
    x = net.add("DequantizeLinear", net.input(whole(dtype, 1, 27, 9, 12)), np.float32(0.05), dtype(zero_point))
    weights = net.add("DequantizeLinear", whole(np.int8, 27, 1, 3, 3), scales, axis=0)
    y = net.add("Conv", x, weights, normal(27), group=27, pads=[1, 1, 1, 1], strides=[1, 2])
    net.add("QuantizeLinear", y, np.float32(0.11), dtype(zero_point))
    net.check("depthwise")
