import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal, whole
from tests.operators.oracle import host


@pytest.mark.parametrize("seed", range(18))
def test_windows_match_the_host(seed):
    random, net, rank = np.random.default_rng(seed), Net(), 1 + seed % 3
    groups, channels, filters = [(1, 5, 19), (3, 4, 7), (21, 1, 1), (1, 70, 33), (4, 1, 2), (1, 1, 1)][seed // 3]
    kernel, strides, dilations, sizes = (
        random.integers(low, high, rank).tolist() for low, high in ((1, 5), (1, 5), (1, 4), (4, 8))
    )
    attributes = {"strides": strides, "dilations": dilations, "pads": random.integers(0, 2, 2 * rank).tolist()}
    attributes |= {"group": groups, "output_padding": [int(random.integers(stride)) for stride in strides]}
    x, weights = normal(1 + seed % 2, groups * channels, *sizes), normal(groups * channels, filters, *kernel)
    bias = normal(groups * filters)
    net.add("Relu", net.add("ConvTranspose", net.input(x), weights, bias, **attributes))
    net.check("transposed", np.maximum(host("ConvTranspose", x, weights, bias, **attributes)[0], 0))


def test_an_output_shape_and_a_skip_connection():
    net = Net(pinned=True)
    y = net.add(
        "ConvTranspose", net.input(normal(1, 6, 5, 4)), normal(6, 9, 3, 3), strides=[2, 2], output_shape=[10, 8]
    )
    net.add("Add", y, net.input(normal(1, 9, 10, 8)))
    net.check("transposed")


def test_eight_bits():
    net = Net()
    x = net.add("DequantizeLinear", net.input(whole(np.uint8, 1, 7, 5, 6)), np.float32(0.05), np.uint8(90))
    weights = net.add("DequantizeLinear", whole(np.int8, 7, 5, 4, 4), np.abs(normal(5)) / 100, axis=1)
    net.add("ConvTranspose", x, weights, normal(5), strides=[2, 2], pads=[1, 1, 1, 1])
    net.check("transposed")
