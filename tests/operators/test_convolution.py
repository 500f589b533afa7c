import numpy as np
import pytest

from graphweld.operators import convolution
from tests.operators.oracle import assert_agrees, host, ints, normal

WINDOWS = [
    {},
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"dilations": [2, 1], "strides": [1, 2], "pads": [2, 1, 0, 0]},
    {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"auto_pad": "SAME_LOWER", "strides": [2, 1]},
    {"auto_pad": "VALID"},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("group", [1, 2, 4])
def test_convolutions_agree(window, group):
    assert_agrees("Conv", normal(2, 4, 8, 9), normal(8, 4 // group, 3, 2), normal(8), group=group, **window)
    assert_agrees("ConvTranspose", normal(2, 4, 4, 5), normal(4, 3, 3, 2), normal(3 * group), group=group, **window)


@pytest.mark.parametrize("extra", [{"output_padding": [1, 0]}, {"output_shape": [8, 9]}, {"output_shape": [10, 11]}])
def test_transposed_convolution_sizes_its_output(extra):
    assert_agrees("ConvTranspose", normal(1, 2, 4, 5), normal(2, 3, 3, 2), strides=[2, 2], **extra)


@pytest.mark.parametrize("spatial", [(11,), (4, 5, 6)])
def test_other_ranks(spatial):
    for op_type in ("Conv", "ConvTranspose"):
        assert_agrees(op_type, normal(2, 3, *spatial), normal(3, 3, *[2] * len(spatial)), strides=[2] * len(spatial))


@pytest.mark.parametrize("limit", [1, 500, 3000])
def test_unfolding_in_parts_changes_nothing(monkeypatch, limit):
    monkeypatch.setattr(convolution, "_UNFOLDED_ELEMENTS", limit)
    assert_agrees("Conv", normal(5, 3, 9, 7), normal(4, 3, 3, 3))


def test_strided_and_empty_inputs():
    assert_agrees("Conv", normal(2, 7, 6, 3).transpose(0, 3, 1, 2)[:, :, ::-1], normal(4, 3, 3, 3))
    assert host("Conv", normal(0, 3, 5, 5), normal(4, 3, 3, 3))[0].shape == (0, 4, 3, 3)


def test_columns_to_image():
    assert_agrees("Col2Im", normal(2, 12, 9), ints(5, 6), ints(2, 3), strides=[2, 2], pads=[1, 1, 0, 0])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((normal(1, 3, 5, 5), normal(4, 2, 3, 3)), "do not fit an input"),
        ((normal(1, 3, 2, 5), normal(4, 3, 3, 3)), "does not fit spatial axis 0"),
        ((normal(1, 3, 5, 5), normal(4, 3, 3, 3), np.ones(1, np.float32)), "4 output channels"),
    ],
)
def test_misfits_are_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        host("Conv", *inputs)
