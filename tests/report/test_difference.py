from math import inf, nan

import numpy as np
import pytest

from graphweld.report.difference import difference


@pytest.mark.parametrize(
    ("actual", "expected", "relative"),
    [
        ([1.0, 9.0], [1.0, 10.0], 0.1),
        ([nan, inf, 1.0], [nan, inf, 2.0], 0.5),
        ([nan], [1.0], inf),
        ([inf], [-inf], inf),
        ([1.0], [1.0, 1.0], inf),
        ([0.5], [0.0], 0.5),
        ([], [], 0),
        (np.uint8([1]), np.uint8([2]), 0.5),
        ([True], [False], 1),
        (["a"], ["b"], inf),
    ],
)
def test_one_array(actual, expected, relative):
    assert difference({"y": np.array(actual)}, {"y": np.array(expected)}).relative == pytest.approx(relative)


def test_a_large_output_does_not_hide_a_small_one():
    assert difference({"large": 1e6, "small": 3.0}, {"large": 1e6, "small": 2.0}) == (0.5, 1)


def test_a_missing_output_or_item():
    assert difference({}, {"y": 1.0}).relative == inf
    assert difference({"y": [1.0, 1.0]}, {"y": [1.0]}).relative == inf
