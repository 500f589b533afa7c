import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, normal, whole

WINDOWS = [
    {"kernel_shape": [2, 3]},
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 2, 1]},
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "dilations": [2, 3], "strides": [2, 2]},
    {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_pools_agree(window):
    x = normal(2, 3, 8, 9)
    for order in (0, 1):
        assert_agrees("MaxPool", x, outputs=2, storage_order=order, **window)
        assert_agrees("AveragePool", x, count_include_pad=order, **window)
    assert_agrees("MaxPool", whole(np.int8, 2, 3, 8, 9), **window)
    assert_agrees("LpPool", x, p=3, **window)


def test_ties_go_to_the_first_element_and_never_to_the_padding():
    assert_agrees("MaxPool", np.zeros((1, 2, 4, 4), np.float32), outputs=2, kernel_shape=[3, 3], pads=[1] * 4)


def test_an_average_does_not_count_what_ceil_mode_adds():
    x = floats(1, 2, 3).reshape(1, 1, 3)
    (y,) = host("AveragePool", x, kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1)
    assert y.ravel().tolist() == [1.5, 3]


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op_type):
    assert_agrees(op_type, normal(2, 3, 4, 5, 2))


def test_unpooling_puts_the_peaks_back():
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    assert_agrees("MaxUnpool", *host("MaxPool", normal(2, 3, 4, 6), outputs=2, **window), **window)
