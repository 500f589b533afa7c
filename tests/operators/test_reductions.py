import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, ints, normal

X = normal(3, 4, 5)
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_follow_their_opset(name):
    assert_agrees(f"Reduce{name}", np.abs(X), opset=11, axes=[0, -1], keepdims=0)
    assert_agrees(f"Reduce{name}", np.abs(X), ints(1))
    assert_agrees(f"Reduce{name}", np.abs(X), keepdims=0)


@pytest.mark.parametrize("name", ["Mean", "Prod", "Sum"])
def test_integers_keep_their_type(name):
    assert_agrees(f"Reduce{name}", (4 * X).astype(np.int32), ints(1))


def test_a_long_sum_down_columns_does_not_drift():
    (total,) = host("ReduceSum", np.full((1 << 18, 2), 0.1, np.float32), ints(0))
    np.testing.assert_allclose(total, 0.1 * (1 << 18), rtol=1e-6)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("count", [0, 1, 5, 90])
def test_top_k_breaks_ties_by_position(largest, count):
    for x in (normal(100, 3), normal(100, 3).round(), normal(100, 3).astype(np.int64)):
        assert_agrees("TopK", x, ints(count), axis=0, largest=largest, outputs=2)


def test_top_k_with_too_few_numbers_falls_back_on_nan():
    assert host("TopK", floats(*[np.nan] * 39, 1), ints(2), outputs=2)[1].tolist() == [39, 0]


@pytest.mark.parametrize("flag", [0, 1])
def test_positions_and_running_totals(flag):
    assert_agrees("ArgMax", X.round(), axis=-1, select_last_index=flag)
    assert_agrees("CumSum", X, np.int64(1), exclusive=flag, reverse=1)
