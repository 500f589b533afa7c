import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build, check
from tests.operators.oracle import normal

DTYPES = [np.float32, np.int64, np.uint8, np.int16]


def counting(dtype, *shape):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_concat_of_transposed_and_reversed_views(isa, dtype):
    feeds = [{"a": counting(dtype, 2, rows, columns)} for rows, columns in ((1, 1), (35, 50), (300, 200))]
    body = "t = Transpose<perm=[0,2,1]>(a)  r = Slice(t, back, far, back, back)  y = Concat<axis=1>(t, r, t)"
    check(body, feeds, {"back": [-1], "far": [-999]}, kernel="concat")


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_gather(isa, axis, dtype):
    feeds = {"x": counting(dtype, 5, 6, 37), "i": np.array([[0, -5, 4], [2, 2, -1]], np.int32)}
    check(f"y = Gather<axis={axis}>(x, i)", feeds, kernel="gather")


@pytest.mark.parametrize("index", [5, -6, 2**40, -(2**63)])
def test_an_index_out_of_range_is_an_error_and_the_session_goes_on(index):
    table, good = normal(5, 8), {"ids": np.array([1, 2])}
    session = gw.compile(build("y = Gather(table, ids)", good, {"table": table}))
    with pytest.raises(gw.GraphweldError, match="'ids' is out of range for an axis of size 5"):
        session.run({"ids": np.array([1, index])})
    np.testing.assert_array_equal(session.run(good)["y"], table[1:3])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("dtype", "index_type"), [(np.float32, np.int64), (np.uint8, np.int32), (np.int64, np.int64)])
def test_gather_elements_of_views(axis, dtype, index_type):
    indices = np.random.default_rng(0).integers(-5, 5, (1, 40, 70)).astype(index_type)
    body = f"t = Transpose<perm=[0,2,1]>(x)  e = Expand(i, heads)  y = GatherElements<axis={axis}>(t, e)"
    check(body, {"x": counting(dtype, 5, 80, 41), "i": indices}, {"heads": [4, 1, 1]}, kernel="gather elements")


@pytest.mark.parametrize(("indices", "problem"), [([[3]], "out of range"), ([[-4]], "out of range"), ([[0]] * 3, "")])
def test_gather_elements_reads_nothing_outside_its_data(indices, problem):
    feeds = {"x": normal(2, 3), "i": np.array(indices)}
    session = gw.compile(build("[pick] y = GatherElements<axis=1>(x, i)", feeds))
    with pytest.raises(gw.GraphweldError, match=f"pick.*{problem}"):
        session.run(feeds)


@pytest.mark.parametrize("indices", [[[0, -6, 4], [2, 2, 5]], [1], 3])
def test_a_gather_of_single_numbers_follows_the_layout_of_its_data(indices):
    body = "t = Transpose<perm=[0,2,1]>(x)  u = Unsqueeze(t, last)  y = Gather<axis=2>(u, i)"
    check(body, {"x": normal(2, 6, 300), "i": np.array(indices)}, {"last": [3]}, kernel="gather numbers")


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_a_softmax_over_a_few_channels_is_native(operator):
    body = f"c = Conv(x, w)  y = {operator}<axis=1>(c)"
    check(body, {"x": normal(2, 8, 5, 7)}, {"w": normal(3, 8, 1, 1)}, kernel="rows")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_pad(mode):
    constants = {"pads": [0, 2, 1, 0, 3, 4], "fill": np.float32(7)}
    check(f'y = Pad<mode="{mode}">(x, pads, fill)', {"x": normal(2, 5, 19)}, constants, kernel="pad")


def test_tile():
    check("y = Tile(x, repeats)", {"x": normal(2, 1, 19)}, {"repeats": [3, 4, 2]}, kernel="tile")
