import numpy as np
import pytest

import graphweld as gw
from tests.autodiff.test_control_flow import assert_slopes
from tests.autodiff.test_model import parse
from tests.operators.oracle import normal

NUMBERS = "<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1}, int64 before = {-2}>"


@pytest.mark.parametrize("rows", ["5", "n"])
def test_the_parts_of_a_split(rows):
    model = parse(f"""(float[{rows},2] x) => (float[a,2] y, float[b] z) {NUMBERS} {{
        parts = SplitToSequence(x, two)  p = SequenceAt(parts, one)  q = SequenceAt(parts, last)  y = Mul(p, q)
        columns = SplitToSequence<axis=-1, keepdims=0>(x, one)  r = SequenceAt(columns, last)  z = Sin(r) }}""")
    assert_slopes(model, lambda x: (x[2:4] * x[4:]).sum() + np.sin(x[:, 1]).sum(), {"x": normal(5, 2)})


def test_a_list_that_is_edited():
    model = parse(f"""(float[n,2] x, float[1,2] v, float[2,2] w) => (float[a,2] y) {NUMBERS} {{
        u = Sin(x)  a = SequenceConstruct(x, v, u)  b = SequenceInsert(a, w, before)  c = SequenceErase(b, before)
        d = SequenceInsert(c, v, zero)  e = SequenceErase(d)  f = ConcatFromSequence<axis=0>(e)
        g = CumSum(f, zero)  h = MatMul(g, w)  y = Sin(h) }}""")
    floats = {"x": normal(3, 2), "v": normal(1, 2), "w": normal(2, 2)}
    assert_slopes(model, lambda x, v, w: np.sin(np.concatenate([v, x, w]).cumsum(0) @ w).sum(), floats)


def test_a_loop_that_fills_a_list():
    model = parse("""(float[n,3] h, float[3,3] w, int64 trips, bool go) => (float[n,t,3] y) {
        none = SequenceEmpty<dtype=1>()
        end, all = Loop(trips, go, h, none) <body = b (int64 i, bool c, float[n,3] s, seq(float[n,3]) old)
            => (bool more, float[n,3] next, seq(float[n,3]) new) {
            more = Identity(c)  p = MatMul(s, w)  next = Sin(p)  new = SequenceInsert(old, next) }>
        stack = ConcatFromSequence<axis=1, new_axis=1>(all)  y = MatMul(stack, w) }""")

    def expected(h, w, trips, go):
        return sum(((h := np.sin(h @ w)) @ w).sum() for _ in range(trips))

    assert_slopes(model, expected, {"h": normal(2, 3), "w": normal(3, 3)}, trips=3, go=True)


def reading(edit):
    return parse(f"""(float[2] x, int64 trips, bool go) => (seq(float[2]) y) {NUMBERS} {{
        start = SequenceConstruct(x)
        y = Loop(trips, go, start) <body = b (int64 i, bool c, seq(float[2]) old) => (bool more, seq(float[2]) new) {{
            more = Identity(c)  p = SequenceAt(old, last)  q = SequenceAt(old, zero)  r = Mul(p, q)  s = Cos(r)
            new = {edit} }}> }}""")


@pytest.mark.parametrize("trips", [0, 3])
def test_a_loop_that_reads_its_list(trips):
    def expected(x, trips, go):
        found = [x]
        for _ in range(trips):
            found.append(np.cos(found[-1] * x))
        return np.sum(found)

    assert_slopes(reading("SequenceInsert(old, s)"), expected, {"x": normal(2)}, trips=trips, go=True)


def test_a_list_that_is_read_and_changed_elsewhere_than_at_its_end_is_refused():
    with pytest.raises(gw.GraphweldError, match="other than by appending"):
        gw.grad(reading("SequenceInsert(old, s, zero)"), "x")


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_split_needs_no_sequence(name, dtype):
    model = parse(f"""({name}[5,2] x) => ({name}[1,2] y, {name}[5] z) {NUMBERS} {{
        parts = SplitToSequence(x, two)  y = SequenceAt(parts, last)
        columns = SplitToSequence<axis=1, keepdims=0>(x, one)  z = SequenceAt(columns, one) }}""")
    x, session = normal(5, 2).astype(dtype), gw.compile(model)
    assert not any("Sequence" in step.kernel for step in session.placement())
    for got, right in zip(session.run({"x": x}).values(), (x[4:], x[:, 1]), strict=True):
        np.testing.assert_array_equal(got, right, strict=True)
