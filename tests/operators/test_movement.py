from types import SimpleNamespace

import numpy as np
import pytest

from tests.operators.oracle import assert_agrees, floats, host, ints, normal

X = normal(2, 1, 4, 6)
VIEWS = [
    ("Identity", (), {}),
    ("Reshape", (ints(0, -1, 3),), {}),
    ("Flatten", (), {"axis": -1}),
    ("Squeeze", (ints(-3),), {}),
    ("Squeeze", (), {"opset": 11, "axes": [1]}),
    ("Unsqueeze", (ints(-1, 0),), {}),
    ("Transpose", (), {"perm": [3, 0, 2, 1]}),
    ("Slice", (ints(-1, 1), ints(-100, 2**62), ints(3, 2), ints(-2, 1)), {}),
    ("Slice", (), {"opset": 9, "starts": [1], "ends": [-1], "axes": [2]}),
    ("Split", (ints(1, 3),), {"axis": 2, "outputs": 2}),
    ("Split", (), {"axis": 3, "outputs": 3, "num_outputs": 3}),
    ("Expand", (ints(3, 1, 5, 1, 1),), {}),
]


@pytest.mark.parametrize(("op_type", "inputs", "settings"), VIEWS)
def test_these_give_views(op_type, inputs, settings):
    assert_agrees(op_type, X, *inputs, **settings)
    assert all(np.shares_memory(result, X) for result in host(op_type, X, *inputs, **settings))


def test_shape_and_size_read_only_the_shape():
    stand_in = SimpleNamespace(shape=(2, 3, 4))
    assert host("Shape", stand_in, start=1)[0].tolist() == [3, 4]
    assert host("Size", stand_in)[0].tolist() == 24


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    assert_agrees("Pad", X, ints(2, 1, 1, 3), np.float32(7), ints(-1, 2), mode=mode)


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        ("Pad", (X, ints(0, 0, -1, 2, 0, 1, 1, -3)), {}),
        ("Pad", (X,), {"opset": 7, "pads": [0, 0, 1, 2, 0, 0, 3, 0], "value": 2.0}),
        ("Slice", (X, ints(-100), ints(-200), ints(3), ints(-1)), {}),
        ("Concat", (X, normal(2, 1, 0, 6), X), {"axis": -2}),
        ("Tile", (X, ints(1, 2, 0, 3)), {}),
        ("Trilu", (X, np.int64(-1)), {"upper": 0}),
        ("SpaceToDepth", (X,), {"blocksize": 2}),
        ("DepthToSpace", (normal(1, 8, 2, 3),), {"blocksize": 2, "mode": "CRD"}),
        ("CenterCropPad", (X, ints(7, 3)), {"axes": [2, 3]}),
    ],
)
def test_copies_agree(op_type, inputs, settings):
    assert_agrees(op_type, *inputs, **settings)


@pytest.mark.parametrize(
    ("op_type", "inputs", "message"),
    [
        ("Reshape", (ints(5, -1),), "cannot reshape"),
        ("Reshape", (ints(-2, 4),), "below -1"),
        ("Unsqueeze", (ints(1, 1),), "repeat"),
        ("Squeeze", (ints(4),), "axis 4 is out of range"),
        ("Split", (ints(3),), "cannot be split"),
        ("Pad", (ints(1, 1), floats(0)), "need 8 pads"),
    ],
)
def test_bad_input_is_refused(op_type, inputs, message):
    with pytest.raises(ValueError, match=message):
        host(op_type, X, *inputs)
