import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal, whole
from tests.operators.oracle import floats, host, ints


@pytest.mark.parametrize("layout", ["input", "channels_last"])
@pytest.mark.parametrize(
    ("shape", "sizes", "attributes"),
    [
        ((2, 19, 5, 7), (2, 19, 10, 14), {}),
        ((1, 70, 1, 1), (1, 70, 6, 5), {"mode": "linear"}),
        ((1, 3, 33, 90), (1, 3, 9, 200), {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        ((1, 5, 31, 29), (1, 5, 7, 11), {"mode": "cubic", "antialias": 1}),
        ((2, 5, 2, 9), (2, 5, 7, 9), {"mode": "cubic", "exclude_outside": 1}),
        ((2, 6, 3, 4, 5), (2, 6, 5, 7, 3), {"mode": "linear"}),
        ((3, 4, 5), (5, 3, 9), {"mode": "linear"}),
        ((2, 3, 4), (2, 3, 4), {}),
    ],
)
def test_sizes_match_the_host(layout, shape, sizes, attributes):
    net, x = Net(), normal(*shape)
    net.add("Resize", getattr(net, layout)(x), "", "", ints(*sizes), **attributes)
    net.check("resize", host("Resize", x, None, None, ints(*sizes), **attributes)[0])


@pytest.mark.parametrize("layout", ["input", "channels_last"])
def test_nearest_moves_bytes(layout):
    net = Net()
    net.add("Resize", getattr(net, layout)(whole(np.int8, 1, 70, 5, 6)), "", floats(1, 1, 2, 3))
    np.testing.assert_array_equal(net.run("resize"), net.expected())


def test_upsample():
    net = Net(opset=9)
    net.add("Upsample", net.input(normal(1, 4, 5, 6)), floats(1, 1, 2, 2), mode="linear")
    net.check("resize")
