import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

from graphweld import GraphweldError
from graphweld.graph.queries import constant_of
from tests.graph.support import check_prepared, operators, parse, prepared
from tests.small_models import normal


def test_constants_and_fixed_shapes_fold():
    model = parse(
        """(float[n,4] x) => (float[n,4] y) {
            s = Shape(x)  last = Constant<value_int=1>()  width = Gather(s, last)  f = Cast<to=1>(width)
            r = Sqrt(f)  k = Mul(w, r)  y = MatMul(x, k) }""",
        w=normal(4, 4),
    )
    result = check_prepared(model, x=(3, 4))
    assert operators(result) == {"MatMul": 1}
    assert list(result.graph.initializers) == ["k"]


def test_a_transposed_weight_is_a_view():
    model = parse("(float[n,30] x) => (y) { t = Transpose(w)  y = MatMul(x, t) }", w=normal(40, 30))
    weight = normal(40, 30)
    model.graph.initializers["w"].const_value = ir.Tensor(weight)
    assert np.shares_memory(constant_of(check_prepared(model, x=(2, 30)).graph[0].inputs[1]), weight)


def test_a_folded_output_is_still_made_by_a_node():
    model = parse("(float[2] x) => (y, z, u) { y = Neg(k)  z = Neg(k)  u = Add(x, y) }", k=normal(2))
    assert operators(check_prepared(model, x=(2,))) == {"Identity": 2, "Add": 1}


@pytest.mark.parametrize(
    "body",
    [
        "a = DequantizeLinear(q, scale)  y = Transpose(a)",
        "a = RandomUniformLike(k)  y = Neg(a)",
        "a = Gather(k, far)  y = Neg(a)",
    ],
)
def test_what_must_not_fold(body):
    constants = {"q": np.ones((2, 2), np.int8), "scale": np.float32(2), "k": normal(2), "far": 5}
    assert len(prepared(parse(f"() => (y) {{ {body} }}", **constants)).graph) == 2


@pytest.mark.parametrize(("version", "left"), [(3, {"Add": 1}), (4, {"Neg": 1, "Add": 1})])
def test_a_default_is_not_a_constant(version, left):
    model = parse("(float[2] x, float[2] k) => (y) { n = Neg(k)  y = Add(x, n) }", 8, k=normal(2))
    model.ir_version = version
    assert operators(check_prepared(model, x=(2,))) == left


def test_training_keeps_every_float_initializer():
    text = "(float[2] x) => (y) { n = Neg(a)  p = Add(x, n)  q = Add(p, b)  y = Add(q, c) }"
    result = prepared(parse(text, a=normal(2), b=normal(2), c=normal(2), unread=normal(2)), training=True)
    assert [value.name for node in result.graph for value in node.inputs if value.is_initializer()] == ["a", "b", "c"]
    assert "unread" in result.graph.initializers


def test_a_large_result_is_left_to_the_run_and_a_huge_one_refused():
    text = "(float[1] x) => (y) { big = ConstantOfShape(size)  y = Add(big, x) }"
    tracemalloc.start()
    try:
        assert "ConstantOfShape" in operators(prepared(parse(text, size=[2**25])))
        with pytest.raises(GraphweldError, match=r"\(ConstantOfShape\) would make a constant of 4,096 GiB"):
            prepared(parse(text, size=[2**20, 2**20]))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_a_known_condition_picks_its_branch():
    model = parse(
        """(float[n,4] x) => (y, z) {
            s = Shape<start=1>(x)  c = Equal(s, four)
            y, z = If(c) <
                then_branch = t () => (p, k) <float[1] own = {2}> { p = Mul(x, own)  k = Neg(own) },
                else_branch = e () => (p, k) { p = Exp(x)  k = Cast<to=1>(s) }> }""",
        four=[4],
    )
    assert operators(check_prepared(model, x=(3, 4))) == {"Mul": 1, "Identity": 2}


def test_the_first_shape_of_a_growing_value_is_not_folded():
    model = parse(
        """(float[2] x) => (y, int64[3] sizes) {
            y, sizes = Loop(three, , x) <body = b (int64 i, bool go, float[] a) => (bool again, float[] r, int64 s) {
                again = Identity(go)  r = Concat<axis=0>(a, a)  s = Size(a) }> }""",
        three=3,
    )
    assert "Size" in operators(check_prepared(model, x=(2,)))


def test_strings_fold():
    model = parse(
        "(int64 i) => (y) { both = Concat<axis=0>(k, k)  y = Gather(both, i) }", k=np.array(["a", "é"], object)
    )
    assert constant_of(prepared(model).graph[0].inputs[0]).tolist() == ["a", "é", "a", "é"]
