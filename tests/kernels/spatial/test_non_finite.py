"""A kernel that multiplied padding or a neighbour by zero would turn it into NaN outside the window."""

import numpy as np
import pytest

from tests.kernels.spatial.support import Net, normal

DOUBLE, HALF = np.float32([1, 1, 2, 2]), np.float32([1, 1, 0.4, 0.4])
# The operator, its channels, its other inputs, its attributes and its kernel.
CASES = {
    "depthwise": ("Conv", 21, [normal(21, 1, 3, 3)], {"group": 21, "pads": [1] * 4}, "depthwise"),
    "narrow groups": ("Conv", 20, [normal(20, 4, 3, 3)], {"group": 5, "dilations": [2, 2]}, "narrow-group"),
    "groups": ("Conv", 21, [normal(9, 7, 3, 2)], {"group": 3, "pads": [1] * 4}, "convolution"),
    "stem": ("Conv", 3, [normal(10, 3, 3, 3)], {"strides": [2, 2], "pads": [1] * 4}, "direct"),
    "pointwise": ("Conv", 13, [normal(5, 13, 1, 1)], {}, "pointwise"),
    "strided": ("Conv", 13, [normal(9, 13, 2, 2)], {"strides": [3, 3]}, "convolution"),
    "transposed": ("ConvTranspose", 6, [normal(6, 5, 3, 3)], {"strides": [2, 2], "group": 2}, "transposed"),
    "average": ("AveragePool", 9, [], {"kernel_shape": [3, 3], "pads": [1] * 4}, "pool"),
    "linear": ("Resize", 9, ["", DOUBLE], {"mode": "linear"}, "resize"),
    "cubic": ("Resize", 9, ["", DOUBLE], {"mode": "cubic"}, "resize"),
    "antialias": ("Resize", 9, ["", HALF], {"mode": "linear", "antialias": 1}, "resize"),
    "cubic antialias": ("Resize", 9, ["", HALF], {"mode": "cubic", "antialias": 1}, "resize"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("layout", ["input", "channels_last"])
def test_a_nan_stays_in_its_windows(case, layout):
    op_type, channels, inputs, attributes, kernel = CASES[case]
    net, x = Net(), normal(2, channels, 20, 25)
    x[0, 0, 6, 7] = x[0, -1, 13, 9] = x[0, 1, -1, -1] = x[1, 1, 10, 18] = np.nan
    net.add(op_type, getattr(net, layout)(x), *inputs, **attributes)
    net.check(kernel)
