import numpy as np
import pytest

from tests.autodiff.checking import assert_gradients, variable
from tests.operators.oracle import ints

NAMES = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


@pytest.mark.parametrize("name", NAMES)
def test_reductions(name):
    assert_gradients(f"Reduce{name}", variable(2, 3, 2, low=0.5, high=2), axes=[-1, 0], keepdims=0, opset=11)


@pytest.mark.parametrize(
    ("axes", "attributes"), [([ints(1)], {}), ([], {"keepdims": 0}), ([], {"noop_with_empty_axes": 1})]
)
def test_ways_to_give_axes(axes, attributes):
    assert_gradients("ReduceMean", variable(2, 3), *axes, **attributes)


def test_a_product_with_zeros():
    x = variable(3, 3)
    x[0, 1] = x[1, :2] = 0
    assert_gradients("ReduceProd", x, ints(1))


@pytest.mark.parametrize("flag", [0, 1])
def test_running_sums(flag):
    assert_gradients("CumSum", variable(2, 4), np.int64(1), exclusive=flag, reverse=flag)
