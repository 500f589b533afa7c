import pytest

from tests.kernels.spatial.support import Net, normal


@pytest.mark.parametrize(
    ("shape", "weights", "attributes"),
    [
        ((2, 70, 9, 8), (67, 70, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 6, 30), (9, 2, 4), {"group": 3, "dilations": [2]}),
    ],
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_weights_that_are_inputs(shape, weights, attributes, has_bias):
    net = Net(pinned=True)
    shapes = (shape, weights, weights[:1])[: 2 + has_bias]
    net.add("Conv", *(net.input(normal(*sizes)) for sizes in shapes), **attributes)
    net.check("convolution f32, run-time")
