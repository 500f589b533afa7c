import numpy as np
import onnx_ir as ir

from tests.graph.support import assert_close, check_prepared, operators, parse, prepared
from tests.peer import run_peer
from tests.small_models import normal

HALF = normal(3, 4).astype(np.float16)


def test_only_the_ends_of_a_float16_model_stay_float16():
    model = parse(
        """(float16[n,4] x) => (float16[n,4] y, bool[n,4] positive) {
            t = Transpose(w)  m = MatMul(x, t)  same = Identity(m)  y = Tanh(same)  positive = Greater(m, zero) }""",
        w=normal(4, 4).astype(np.float16),
        zero=np.float16(0),
    )
    result = check_prepared(model, 2e-3, x=HALF)
    assert operators(result) == {"Cast": 2, "MatMul": 1, "Tanh": 1, "Greater": 1}
    assert {value.dtype for value in result.graph.initializers.values()} == {ir.DataType.FLOAT}


def test_a_cast_to_float16_still_rounds():
    model = parse("(float[n] x) => (float[n] y) { h = Cast<to=10>(x)  n = Neg(h)  y = Cast<to=1>(n) }")
    x = np.array([1.0001, 2049, 1e-9], np.float32)
    assert_close(run_peer(prepared(model), {"x": x}), [-x.astype(np.float16).astype(np.float32)], 0)


def test_a_loop_body_is_widened_and_keeps_its_interface():
    model = parse(
        """(float16[3,4] x) => (float16[3,4] y) { k = Neg(x)
            y = Loop(three, , x) <body = b (int64 i, bool go, float16[3,4] a) => (bool again, float16[3,4] r) {
                again = Identity(go)  m = Mul(a, k)  r = Tanh(m) }> }""",
        three=3,
    )
    result = check_prepared(model, 4e-3, x=HALF)
    assert {node.outputs[0].dtype for node in result.graph.all_nodes() if node.op_type == "Mul"} == {ir.DataType.FLOAT}
