import pickle
import types

import numpy as np
import pytest

import graphweld as gw
from graphweld.formats.mxnet.loader import INFERRED_RANK
from graphweld.runtime.feeds import FeedChecker
from graphweld.runtime.program import Port
from tests.runtime.models import assert_close, encoder, encoder_feeds


class Foreign:
    """A tensor of another library, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array

    def __dlpack__(self, **arguments):
        return self._array.__dlpack__(**arguments)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def convert(given, dtype):
    return FeedChecker([Port("x", np.dtype(dtype), None)]).arrays({"x": given})[0]


@pytest.fixture(scope="module")
def session():
    return gw.compile(encoder())


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        Foreign,
        memoryview,
        read_only,
        unaligned,
        list,
        np.ma.array,
        lambda array: array.repeat(2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.uint8) if array.dtype == np.int64 else array,
    ],
)
def test_inputs_as_people_pass_them(session, form):
    feeds = encoder_feeds(2, 5)
    given = types.MappingProxyType({name: form(array) for name, array in feeds.items()})
    assert_close(session.run(given), session.run(feeds))


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        (3, np.float32, 3.0),
        (0.1, np.float32, np.float32(0.1)),
        (np.int8(-3), np.int64, -3),
        (True, np.bool_, True),
        ([0, 1], np.bool_, [False, True]),
        ([2.0], np.int32, [2]),
        ([], np.int64, []),
        ([2**63 - 1], np.int64, [2**63 - 1]),
        ([2**62 + 1, 1.0], np.int64, [2**62 + 1, 1]),
        ([2**64 - 1, 1], np.uint64, [2**64 - 1, 1]),
        ([np.inf], np.float16, [np.inf]),
        (["é", b"b\0"], object, ["é", "b\0"]),
        (np.array(["a"]), object, ["a"]),
    ],
)
def test_conversions(given, dtype, expected):
    np.testing.assert_array_equal(convert(given, dtype), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ([2**31], np.int32),
        ([-1], np.uint64),
        ([2**70], np.int64),
        (np.uint64([2**63]), np.int64),
        (np.int8([-1]), np.uint8),
        (np.float64([2**63]), np.int64),
        ([1.5], np.int64),
        ([np.nan], np.int64),
        (np.float32([np.nan]), np.int32),
        ([2], np.bool_),
        ([2**24 + 1], np.float32),
        ([2**63 - 1], np.float64),
        ([1j], np.float32),
        (["1"], np.float32),
        ([None], np.float32),
        ([1], object),
        ([[1], [1, 2]], np.float32),
        ({"a": 1}, np.float32),
        (None, np.float32),
        (np.ma.array([1.0], mask=True), np.float64),
    ],
)
def test_a_conversion_that_would_change_the_meaning_is_refused(given, dtype):
    with pytest.raises(gw.GraphweldError, match="input 'x'"):
        convert(given, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda feeds: {"ids": feeds["ids"]}, "input 'mask' is missing"),
        (lambda feeds: feeds | {"extra": 1}, "no input 'extra'. Its inputs are: ids, mask"),
        (lambda feeds: feeds | {"ids": feeds["ids"][0]}, "input 'ids' .* rank 1, .* rank 2"),
        (
            lambda feeds: feeds | {"mask": feeds["mask"][[0, 1, 1]]},
            "input 'mask' .* 'batch' is 3, but it is 2 in input 'ids'",
        ),
        (lambda feeds: feeds["ids"], "takes a dict"),
    ],
)
def test_mistakes_name_the_input_and_the_session_goes_on(session, change, message):
    feeds = encoder_feeds(2, 5)
    expected = session.run(feeds)
    with pytest.raises(gw.GraphweldError, match=message):
        session.run(change(feeds))
    assert_close(session.run(feeds), expected)


def test_a_fixed_axis_is_enforced():
    with pytest.raises(gw.GraphweldError, match=r"input 'ids' has the shape \(2, 5\), but the model takes \(1, 5\)"):
        gw.compile(encoder(), shapes={"ids": (1, 5)}).run(encoder_feeds(2, 5))


def test_a_rank_that_the_loader_guessed_says_so():
    model = gw.load(encoder())
    model.graph.inputs[0].metadata_props[INFERRED_RANK] = "1"
    with pytest.raises(gw.GraphweldError, match=r"rank was inferred; .* shapes="):
        gw.compile(model).run({"ids": [1], "mask": [[0]]})


def test_an_array_that_came_through_pickle_needs_no_conversion(monkeypatch):
    checker = FeedChecker([Port("x", np.dtype("f8"), (2,))])
    monkeypatch.delattr(FeedChecker, "_convert")
    array = pickle.loads(pickle.dumps(np.ones(2)))
    assert checker.arrays({"x": array})[0] is array
