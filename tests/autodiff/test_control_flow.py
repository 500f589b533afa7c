import numpy as np
import pytest

import graphweld as gw
from tests.autodiff.checking import finite_differences, run_in_onnxruntime
from tests.autodiff.test_model import parse
from tests.formats.mxnet.recorded import unpack
from tests.operators.oracle import normal


def assert_slopes(model, expected, floats, **others):
    """`expected` gives the sum of the outputs from float64 arrays."""
    slopes = {name: finite_differences(lambda wide: expected(**wide, **others), floats, name) for name in floats}
    feeds = floats | {name: np.asarray(value) for name, value in others.items()}
    for source in (model, gw.partition(model, "cpu", training=True)):
        derived = gw.grad(source, list(floats))
        # ONNX Runtime's optimizer breaks the Reshape of an empty stack.
        peers = [run_in_onnxruntime(derived, feeds)] if others.get("trips", 1) else []
        for results in (gw.compile(derived).run(feeds), *peers):
            for name, slope in slopes.items():
                assert results[f"{name}_grad"].shape == slope.shape
                np.testing.assert_allclose(results[f"{name}_grad"], slope, rtol=1e-4, atol=1e-4, err_msg=name)


LOOP = """(float[n,3] h, float[3,3] w, float[t,n,3] x, int64 trips, bool go) => (float[n,3] y, float[k,n,3] z) {
    y, unread, rows = Loop(trips, go, h, h) <body = b (int64 i, bool c, float[n,3] s, float[n,3] late)
        => (bool more, float[n,3] next, float[n,3] later, float[n,3] row) <int64 last = {2}> {
        item = Gather(x, i)  p = MatMul(s, w)  q = Add(p, item)  r = Add(q, late)  next = Tanh(r)
        later = Identity(s)  row = Mul(next, s)  more = Less(i, last) }>
    z = Sin(rows) }"""


@pytest.mark.parametrize("trips", [0, 2, 9])
def test_a_loop_that_may_stop_early(trips):
    def expected(h, w, x, trips, go):
        total, late = 0, h
        for item in x[: min(trips, 3)]:
            h, late = np.tanh(h @ w + item + late), h
            total += np.sin(h * late).sum()
        return total + h.sum()

    assert_slopes(
        parse(LOOP), expected, {"h": normal(2, 3), "w": normal(3, 3), "x": normal(4, 2, 3)}, trips=trips, go=True
    )


def test_the_bodies_of_both_passes_are_fused():
    steps = gw.compile(gw.grad(parse(LOOP), ["w"])).placement()
    products = [step for step in steps if any("MatMul" in name for name in step.nodes)]
    assert len(products) >= 3
    assert all(step.tier != "host" for step in products)
    assert any(len(step.nodes) > 1 and "/grad/" in step.nodes[0] for step in products)


def test_a_scan_along_any_axis_and_in_either_direction():
    model = parse("""(float[2] h, float[2,t] a, float[t,2] b, float[2,t] u) => (float[2] y, float[2,t] z) {
        y, rows = Scan(h, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = s (float[2] s, float[2] p, float[2] q) => (float[2] next, float[2] row) {
            m = Mul(s, p)  n = Add(m, q)  next = Sin(n)  row = Mul(next, h) }>
        z = Mul(rows, u) }""")

    def expected(h, a, b, u):
        total, state = 0, h
        for first, second, weight in zip(a.T, b[::-1], u.T[::-1], strict=True):
            state = np.sin(state * first + second)
            total += (state * h * weight).sum()
        return total + state.sum()

    assert_slopes(
        model, expected, {"h": normal(2), "a": normal(2, 3), "b": normal(3, 2), "u": normal(2, 3)[::-1].copy()}
    )


def test_a_state_that_grows():
    model = parse("""(float[1] x, int64 trips, bool go) => (float[k] y) {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[m] s) => (bool more, float[j] next) {
            more = Identity(c)  p = Mul(s, x)  q = Cos(p)  next = Concat<axis=0>(s, q) }> }""")

    def expected(x, trips, go):
        state = x
        for _ in range(trips):
            state = np.concatenate([state, np.cos(state * x)])
        return state.sum()

    assert_slopes(model, expected, {"x": normal(1)}, trips=3, go=True)


@pytest.mark.parametrize("case", ["foreach_cell", "while_2", "cond_then", "cond_else", "nested"])
def test_the_control_flow_of_mxnet(case, tmp_path):
    recording = unpack(f"gluon/{case}", tmp_path)
    model, name = gw.load(recording.symbol, shapes=recording.ranks), max(recording.feeds)
    forward, x = gw.compile(model), recording.feeds[name]
    gradient = gw.compile(gw.grad(model, name)).run(recording.feeds)[f"{name}_grad"]
    step = normal(*x.shape) / 300
    ends = [forward.run(recording.feeds | {name: x + move}).values() for move in (step, -step)]
    change = sum((high.astype(float) - low).sum() for high, low in zip(*ends, strict=True)) / 2
    assert change == pytest.approx((gradient * step).sum(), rel=5e-3)


@pytest.mark.parametrize("trips", [0, 3])
def test_a_weight_that_a_body_multiplies_by_in_several_ways(trips):
    model = parse("""(float[n,3] h, float[3,3] w, float[3,3] v, int64 trips, bool go) => (float[n,3] y) {
        y = Loop(trips, go, h) <body = b (int64 i, bool c, float[n,3] s) => (bool more, float[n,3] next) {
            more = Identity(c)  p = Gemm<transB=1>(s, w)  q = Sin(p)  t = Transpose(w)  r = MatMul(q, t)
            u = MatMul(r, w)  k = Gemm<alpha=0.5>(s, v)  e = Add(u, k)  next = Tanh(e) }> }""")

    def expected(h, w, v, trips, go):
        for _ in range(trips):
            h = np.tanh(np.sin(h @ w.T) @ w.T @ w + h @ v / 2)
        return h.sum()

    assert_slopes(
        model, expected, {"h": normal(2, 3), "w": normal(3, 3) / 2, "v": normal(3, 3).T}, trips=trips, go=True
    )


def test_a_loop_keeps_the_random_numbers_of_each_trip():
    model = parse("""(float[99] x, int64 trips, bool go) => (float[99] y) <float half = {0.5}, bool on = {1}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[99] s) => (bool more, float[99] next) {
            more = Identity(c)  r = RandomUniformLike(x)  p = Mul(s, r)  next = Dropout(p, half, on) }> }""")
    feeds = {"x": normal(99), "trips": np.array(2), "go": np.array(True)}
    derived = gw.grad(model, "x")
    for results in (gw.compile(derived).run(feeds), run_in_onnxruntime(derived, feeds)):
        assert 0 < np.count_nonzero(results["y"]) < 60
        np.testing.assert_allclose(results["x_grad"] * feeds["x"], results["y"], rtol=1e-5)


@pytest.mark.parametrize(
    "statement",
    [
        "r = If(c) <then_branch = t () => (float[2] a) { [noise] a = RandomUniformLike(x) },"
        " else_branch = e () => (float[2] b) { b = Abs(x) }>  next = Mul(s, r)",
        "[noise] r = RandomUniformLike(x)  p = Mul(r, x)  q = Sin(s)  next = Concat<axis=0>(q, p)",
        "[noise] r = RandomUniformLike(s)  p = Mul(r, s)  next = Concat<axis=0>(s, p)",
    ],
)
def test_random_numbers_that_cannot_be_kept_are_refused(statement):
    model = parse(f"""(float[2] x, int64 trips, bool go) => (float[k] y) {{
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[m] s) => (bool more, float[j] next) {{
            more = Identity(c)  {statement} }}> }}""")
    with pytest.raises(gw.GraphweldError, match=r"'noise'.*numbers"):
        gw.grad(model, "x")


def test_a_state_that_changes_its_rank_is_named_as_the_cause():
    model = parse("""(float[2] x, float[2, 2] w, int64 trips, bool go) => (float y) {
        z = Loop(trips, go, x) <body = b (int64 i, bool c, float[] s) => (bool more, float[] next) {
            more = Identity(c)  first = Constant<value_ints = [0]>()  u = Unsqueeze(s, first)  next = MatMul(u, w) }>
        y = ReduceSumSquare<keepdims = 0>(z) }""")
    with pytest.raises(gw.GraphweldError, match=r"rank of 'u' is not known.*each trip of a loop"):
        gw.grad(model, "x")
