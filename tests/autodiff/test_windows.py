import numpy as np
import pytest

from tests.autodiff.checking import assert_gradients, variable

WINDOWS = [
    {},
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"dilations": [2, 1], "strides": [1, 2], "pads": [1, 1, 0, 0]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("group", [1, 2])
def test_convolutions(window, group):
    assert_gradients("Conv", variable(2, 2, 6, 4), variable(4, 2 // group, 3, 2), variable(4), group=group, **window)
    assert_gradients("ConvTranspose", variable(2, 4, 3, 2), variable(4, 2, 3, 2), group=group, **window)


@pytest.mark.parametrize("extra", [{"output_padding": [1]}, {"output_shape": [6]}, {"output_shape": [8]}])
def test_transposed_convolution_with_a_chosen_size(extra):
    assert_gradients("ConvTranspose", variable(1, 2, 3), variable(2, 1, 3), variable(1), strides=[2], **extra)


def test_a_stride_that_skips_inputs_and_wide_groups():
    assert_gradients("Conv", variable(3, 6, 7), variable(4, 3, 1), strides=[4], group=2)


@pytest.mark.parametrize("window", [*WINDOWS, {"strides": [2, 3], "pads": [1, 1, 1, 0], "ceil_mode": 1}], ids=str)
@pytest.mark.parametrize(
    ("op_type", "attributes"), [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]
)
def test_pools(op_type, attributes, window):
    assert_gradients(op_type, variable(2, 2, 6, 5), kernel_shape=[3, 2], opset=22, **attributes, **window)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", "LpPool"])
def test_other_pools(op_type):
    assert_gradients(op_type, variable(2, 2, 3, 4), **({"kernel_shape": [2, 2], "p": 3} if op_type == "LpPool" else {}))


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise(op_type, stride):
    settings = {"group": 3, "strides": [stride, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    assert_gradients(op_type, variable(2, 3, 5, 6), variable(3, 1, 3, 2), **settings)


def test_columns_to_image():
    settings = {"strides": [2, 1], "pads": [1, 0, 0, 1], "dilations": [1, 2]}
    assert_gradients("Col2Im", variable(2, 12, 8), np.array([4, 5]), np.array([3, 2]), **settings)
