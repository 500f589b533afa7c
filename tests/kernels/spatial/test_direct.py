import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal


@pytest.mark.parametrize(
    ("shape", "filters"), [((1, 16, 33, 35), 96), ((2, 37, 5, 3), 24), ((1, 5, 2), 3), ((1, 9, 2, 3, 11), 61)]
)
def test_pointwise(shape, filters):
    net, ones = Net(), (1,) * (len(shape) - 2)
    y = net.add("Conv", net.channels_last(normal(*shape)), normal(filters, shape[1], *ones), normal(filters))
    net.add("Relu", y)
    net.check("pointwise")


@pytest.mark.parametrize("layout", ["input", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ((2, 3, 31, 45), (32, 3, 3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((1, 4, 3, 1), (32, 4, 2, 5), {"pads": [5, 20, 0, 33], "dilations": [2, 3]}),
        ((2, 1, 3001), (13, 1, 10), {"strides": [5]}),
        ((1, 2, 4, 500), (32, 2, 3, 3), {"auto_pad": "SAME_LOWER"}),
    ],
)
def test_few_channels_are_read_in_place(layout, shape, weights, attributes):
    net = Net()
    net.add("Conv", getattr(net, layout)(normal(*shape)), normal(*weights), **attributes)
    net.check("direct")


def test_padding_does_not_read_the_neighbours_of_a_slice():
    net, x = Net(), np.full((1, 3, 12, 40), np.nan, np.float32)
    x[..., 2:10, 3:36] = normal(1, 3, 8, 33)
    inner = net.add("Slice", net.input(x), *np.array([[2, 3], [10, 36], [2, 3]]))
    net.add("Conv", inner, normal(32, 3, 3, 3), pads=[1, 1, 1, 1])
    net.check("direct")
