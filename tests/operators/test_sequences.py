import numpy as np
import pytest

from tests.operators.oracle import host, ints


def listed(sequence):
    return [tensor.tolist() for tensor in sequence]


def test_edits_leave_the_original_alone():
    sequence = [ints(1), ints(2)]
    assert listed(host("SequenceInsert", sequence, ints(3), np.int64(-1))[0]) == [[1], [3], [2]]
    assert listed(host("SequenceErase", sequence)[0]) == [[1]]
    assert listed(sequence) == [[1], [2]]


def test_split_and_join():
    x = np.arange(10).reshape(2, 5)
    assert [part.shape for part in host("SplitToSequence", x, np.int64(2), axis=1)[0]] == [(2, 2), (2, 2), (2, 1)]
    (columns,) = host("SplitToSequence", x, axis=1, keepdims=0)
    np.testing.assert_array_equal(host("ConcatFromSequence", columns, axis=-1, new_axis=1)[0], x)


def test_what_is_missing_is_refused():
    with pytest.raises(IndexError, match="position -2"):
        host("SequenceAt", [ints(1)], np.int64(-2))
    with pytest.raises(IndexError, match="length 0"):
        host("SequenceErase", [])
    with pytest.raises(ValueError, match="empty"):
        host("OptionalGetElement", host("Optional")[0])
