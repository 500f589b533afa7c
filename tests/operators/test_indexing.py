import tracemalloc

import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, host, ints, normal

X = normal(3, 4, 2)


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        ("Gather", (ints(5, 6), np.int64(-1)), {}),
        ("Gather", (X, ints(3, -4, 0, 0).reshape(2, 2)), {"axis": 1}),
        ("GatherElements", (X, ints(3, -1, 0, 2).reshape(2, 2, 1)), {"axis": 1}),
        ("GatherND", (X, ints(3, -1, 0).reshape(3, 1)), {"batch_dims": 1}),
        ("Scatter", (X, ints(3, 0).reshape(1, 2, 1), normal(1, 2, 1)), {"axis": 1, "opset": 9}),
        ("ScatterElements", (X, ints(3, -1).reshape(1, 2, 1), normal(1, 2, 1)), {"axis": 1, "reduction": "add"}),
        ("ScatterND", (X, ints(2, 1, 0, -1).reshape(2, 2), normal(2, 2)), {"reduction": "max"}),
        ("Compress", (X, np.array([False, True, True])), {"axis": 1}),
        ("NonZero", (X > 0,), {}),
        ("ReverseSequence", (X, ints(3, 1, 2, 3)), {}),
        ("Unique", (X.round(),), {"outputs": 4, "sorted": 0}),
        ("Unique", (np.sign(X.reshape(12, 2)),), {"outputs": 4, "axis": 0}),
    ],
)
def test_indexing_agrees(op_type, inputs, settings):
    assert_agrees(op_type, *inputs, **settings)


def test_an_empty_index_tuple_addresses_the_whole_tensor():
    (y,) = host("ScatterND", ints(1, 2), np.empty((2, 0), np.int64), ints(1, 1, 2, 2).reshape(2, 2), reduction="add")
    assert y.tolist() == [4, 5]


@pytest.mark.parametrize("op_type", ["Gather", "GatherND"])
def test_an_index_out_of_range_is_refused(op_type):
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        host(op_type, X, ints(3))


def test_gathering_from_an_unaligned_table_does_not_copy_it():
    table = np.frombuffer(b"\0" + normal(1024, 256).tobytes(), np.float32, offset=1).reshape(1024, 256)
    tracemalloc.start()
    (rows,) = host("Gather", table, ints(5, -1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(rows, normal(1024, 256)[[5, -1]])
    assert peak < table.nbytes / 8
