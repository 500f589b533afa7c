import pickle

import ml_dtypes
import numpy as np
from onnx import TensorProto

from tests.operators.oracle import assert_agrees, floats, host, ints


def test_floats_truncate_and_integers_wrap():
    assert_agrees("Cast", floats(-1.7, -0.2, 0.0, 2.9), to=TensorProto.INT32)
    assert_agrees("Cast", floats(-1.7, -0.0, np.nan), to=TensorProto.BOOL)
    assert_agrees("Cast", ints(200, -129), to=TensorProto.INT8)
    assert host("Cast", ints(9, -9), to=TensorProto.INT4)[0].tolist() == [-7, 7]


def test_strings():
    assert_agrees("Cast", floats(0.25, -3, np.inf, np.nan), to=TensorProto.STRING)
    assert_agrees("Cast", np.array(["1e-2", "-INF", "7"], object), to=TensorProto.FLOAT)


def test_eight_bit_floats_saturate_unless_told_not_to():
    like = np.zeros(1, ml_dtypes.float8_e4m3fn)
    assert host("CastLike", floats(1e6), like)[0].item() == 448
    assert np.isnan(host("CastLike", floats(1e6), like, saturate=0)[0].item())


def test_an_array_from_another_process_keeps_its_range():
    x = pickle.loads(pickle.dumps(np.array([2**32 - 1], np.uint32)))
    assert host("Cast", x, to=TensorProto.INT64)[0].tolist() == [2**32 - 1]
