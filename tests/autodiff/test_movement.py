import numpy as np
import pytest

from tests.autodiff.checking import assert_gradients, variable
from tests.operators.oracle import ints

X = variable(2, 4, 3)
CASES = [
    ("Reshape", (X, ints(0, -1)), {}),
    ("Flatten", (X,), {"axis": 2}),
    ("Unsqueeze", (X,), {"axes": [1], "opset": 11}),
    ("Squeeze", (variable(2, 1), ints(1)), {}),
    ("Transpose", (X,), {"perm": [1, 2, 0]}),
    ("Transpose", (X,), {}),
    ("Concat", (X, variable(2, 1, 3), np.ones((2, 2, 3), np.float32)), {"axis": -2}),
    ("Split", (X, ints(1, 3)), {"axis": 1, "outputs": 2}),
    ("Slice", (X, ints(-3, 1), ints(2**62, 2), ints(1, -1)), {}),
    ("Slice", (X, ints(-1), ints(-9), ints(1), ints(-2)), {}),
    ("Slice", (X,), {"starts": [1, -9], "ends": [2, 3], "opset": 9}),
    ("Pad", (X, ints(0, 1, -1, 1, -2, 2), variable()), {}),
    ("Pad", (X, ints(2, 1), None, ints(1)), {"mode": "reflect"}),
    ("Tile", (X, ints(2, 1, 3)), {}),
    ("Trilu", (X, np.int64(1)), {}),
    ("ReverseSequence", (X, ints(1, 2, 2, 1)), {}),
    ("SpaceToDepth", (variable(1, 2, 2, 4),), {"blocksize": 2}),
    ("DepthToSpace", (variable(1, 8, 1, 2),), {"blocksize": 2}),
    ("DepthToSpace", (variable(1, 8, 1, 2),), {"blocksize": 2, "mode": "CRD"}),
    ("Gather", (variable(5, 3), ints(1, 1, -1, 4).reshape(2, 2)), {"opset": 11}),
    ("Gather", (X, np.int32(2)), {"axis": -2}),
    ("GatherElements", (X, ints(3, 3, -1, 0).reshape(2, 2, 1)), {"axis": 1}),
    ("GatherND", (X, ints(1, 2, 1, 2, 0, -1).reshape(3, 2)), {}),
    ("Compress", (X, np.array([True, False, True])), {"axis": 1}),
    ("Compress", (X, np.array([False, True, True, False, True])), {}),
    ("TopK", (X, ints(2)), {"axis": 1, "outputs": 2}),
    ("ScatterElements", (X, ints(3, 0).reshape(1, 2, 1), variable(1, 2, 1)), {"axis": 1}),
    ("ScatterND", (X, ints(1, 2, 0, 0).reshape(2, 2), variable(2, 3)), {"reduction": "add"}),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_movement(op_type, inputs, attributes):
    assert_gradients(op_type, *inputs, **attributes)
