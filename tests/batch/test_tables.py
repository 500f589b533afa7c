import numpy as np
import pytest

import graphweld as gw
from tests.runtime.models import assert_close, encoder, encoder_feeds, floats, parse

pa = pytest.importorskip("pyarrow")
from graphweld.batch.tables import check_columns, run_table  # noqa: E402


def doubler(shape):
    return gw.compile(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Add(x, x) }}"))


def test_rows_of_different_lengths_keep_their_order_and_get_their_own_answers():
    session = gw.compile(encoder())
    rows = [encoder_feeds(1, length, seed) for seed, length in enumerate([3, 5, 3, 1, 5])]
    table = pa.table({"id": range(5), **{name: [row[name][0].tolist() for row in rows] for name in ("ids", "mask")}})
    result = run_table(session, table, keep=["id"])
    assert result.column_names == ["id", "hidden"]
    assert result["id"].to_pylist() == list(range(5))
    for row, hidden in zip(rows, result["hidden"].to_pylist(), strict=True):
        assert_close(np.float32(hidden), session.run(row)["hidden"][0])


@pytest.mark.parametrize("batch", ["n", "1", "3"])
@pytest.mark.parametrize(
    "column",
    [
        lambda x: pa.array(x.tolist()),
        lambda x: pa.array(x.reshape(-1, 6).tolist(), pa.list_(pa.float32(), 6)),
        lambda x: pa.array([[[0.0]], *x.tolist()]).slice(1),
        lambda x: pa.chunked_array([x[:2].tolist(), x[2:].tolist()]),
        lambda x: pa.FixedShapeTensorArray.from_numpy_ndarray(x),
    ],
    ids=["nested", "flat", "sliced", "chunked", "tensor"],
)
def test_forms_of_column_and_fixed_batches(column, batch):
    x = floats(5, 2, 3)
    result = run_table(doubler(f"{batch}, 2, 3"), pa.table({"x": column(x)}))
    assert_close(np.float32(result["y"].to_pylist()), 2 * x)


def test_scalar_column():
    assert run_table(doubler("n"), pa.table({"x": [1, 2]}))["y"].to_pylist() == [2, 4]
    assert run_table(doubler("n, 1"), pa.table({"x": [1, 2]}))["y"].to_pylist() == [[2], [4]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[[1.0]], None], "'x' has a null"),
        ([[[1.0, None]]], "'x' has a null"),
        ([[[1.0, 2.0], [3.0]]], "differ in length"),
        ([[["a"]]], "input 'x'"),
    ],
)
def test_bad_cells(cells, message):
    with pytest.raises(gw.GraphweldError, match=message):
        run_table(doubler("n, a, b"), pa.table({"x": cells}))


def test_output_that_is_not_by_row():
    session = gw.compile(parse("g (float[n, 2] x) => (float[1, 1] y) { y = ReduceSum(x) }"))
    with pytest.raises(gw.GraphweldError, match=r"output 'y'.* 3 rows"):
        run_table(session, pa.table({"x": [[1, 2]] * 3}))


@pytest.mark.parametrize(
    ("columns", "keep", "message"),
    [(["z"], None, "input 'x'"), (["x"], ["id"], "no column 'id'"), (["x", "y"], None, "output 'y'")],
)
def test_columns_are_checked(columns, keep, message):
    with pytest.raises(gw.GraphweldError, match=message):
        check_columns(doubler("n"), columns, keep)
