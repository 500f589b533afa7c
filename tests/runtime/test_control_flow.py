import numpy as np
import pytest

import graphweld as gw
from tests.runtime.models import assert_agrees, assert_close, floats, parse

BACKENDS = pytest.mark.parametrize("backend", ["cpu", []])

NESTED = parse(
    """g (int64 trips, bool flag, float[n, 8] x) => (float[n, 8] last, float[?, n, 8] all) {
        outer = Tanh(x)
        last, all = Loop<body = step (int64 i, bool go, float[n, 8] h) => (bool on, float[n, 8] next, float[n, 8] row) {
            on = Identity(go)
            row = Add(h, outer)
            [choose] next = If(flag) <
                then_branch = yes () => (float[n, 8] a) { [inner] p = MatMul(row, w) q = Add(p, x) a = Tanh(q) },
                else_branch = no () => (float[n, 8] b) { b = Identity(outer) }>
        }>(trips, "", x)
    }""",
    w=floats(8, 8),
)


@BACKENDS
def test_nested_bodies_capture_values_and_weights(backend):
    session = gw.compile(NESTED, backend)
    for trips, flag, rows in [(3, True, 2), (1, False, 5), (2, True, 1)]:
        assert_agrees(session, NESTED, {"trips": np.array(trips), "flag": np.array(flag), "x": floats(rows, 8)})
    x = floats(2, 8)
    none = session.run({"trips": 0, "flag": True, "x": x})
    assert_close(none["last"], x)
    assert not np.shares_memory(none["last"], x)
    assert (len(none["all"]), none["all"].ndim, none["all"].dtype) == (0, 3, np.float32)


def test_placement_and_profile_cover_the_bodies():
    session = gw.compile(NESTED)
    steps = session.placement()
    (seconds,) = session._profile({"trips": 2, "flag": True, "x": floats(2, 8)}, 1).seconds
    by_node = {name: time for step, time in zip(steps, seconds, strict=True) for name in step.nodes}
    assert by_node["inner"] > 0
    assert by_node["choose"] > 0


@BACKENDS
def test_a_loop_ends_on_its_condition_and_its_state_may_grow(backend):
    model = parse(
        """g (bool start, float[?] x) => (float[?] y) {
            y = Loop<body = step (int64 i, bool go, float[?] h) => (bool on, float[?] next) {
                next = Concat<axis = 0>(h, h) size = Size(next) on = Less(size, limit)
            }>("", start, x)
        }""",
        limit=20,
    )
    session = gw.compile(model, backend)
    for start in (True, False):
        assert_agrees(session, model, {"start": np.array(start), "x": floats(3)})


@BACKENDS
@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_directions = [1, 0], scan_output_directions = [1],",
        "scan_input_axes = [1, -2], scan_output_axes = [-1],",
    ],
)
def test_scan(backend, attributes):
    model = parse(
        f"""g (float[3] s, float[3, 3] a, float[3, 3] b) => (float[3] last, float[3, 3] all) {{
            last, all = Scan<num_scan_inputs = 2, {attributes}
                body = step (float[3] h, float[3] p, float[3] q) => (float[3] next, float[3] row) {{
                    m = Mul(h, p) next = Add(m, q) row = Sub(next, s)
                }}>(s, a, b)
        }}"""
    )
    assert_agrees(gw.compile(model, backend), model, {"s": floats(3), "a": floats(3, 3), "b": floats(3, 3, seed=1)})


def test_scan_of_opset_8_has_a_batch_and_lengths():
    model = parse(
        """g (int64[2] lengths, float[2, 1] s, float[2, 3, 1] a) => (float[2, 1] last, float[2, 3, 1] all) {
            last, all = Scan<num_scan_inputs = 1, body = f (float[1] h, float[1] p) => (float[1] next, float[1] row) {
                next = Add(h, p) row = Identity(next)
            }>(lengths, s, a)
        }""",
        opset=8,
    )
    assert_agrees(gw.compile(model), model, {"lengths": np.array([3, 2]), "s": floats(2, 1), "a": floats(2, 3, 1)})


@BACKENDS
def test_sequences(backend):
    model = parse(
        """g (seq(float[?]) items, float[1] x) => (seq(float[?]) longer, seq(float[?]) mapped) {
            longer = SequenceInsert(items, x)
            mapped = SequenceMap<body = each (float[?] item, float[1] k) => (float[?] y) {
                p = Mul(item, k) y = Add(p, x)
            }>(longer, x)
        }"""
    )
    session, feeds = gw.compile(model, backend), {"items": [floats(2), floats(3)], "x": floats(1)}
    assert_agrees(session, model, feeds)
    assert len(feeds["items"]) == 2
    assert not np.shares_memory(session.run(feeds)["longer"][0], feeds["items"][0])
    with pytest.raises(gw.GraphweldError, match="input 'items' is a sequence"):
        session.run(feeds | {"items": floats(2)})


@BACKENDS
def test_an_input_of_optional_type(backend):
    model = parse(
        """g (optional(float[2]) maybe, float[2] x) => (float[2] y) {
            has = OptionalHasElement(maybe)
            y = If(has) <then_branch = yes () => (float[2] a) { got = OptionalGetElement(maybe) a = Add(got, x) },
                         else_branch = no () => (float[2] b) { b = Neg(x) }>
        }"""
    )
    session = gw.compile(model, backend)
    assert session.run({"x": [1, 2], "maybe": [1, 1]})["y"].tolist() == [2, 3]
    assert session.run({"x": [1, 2], "maybe": None})["y"].tolist() == [-1, -2]
    assert session.run({"x": [1, 2]})["y"].tolist() == [-1, -2]


@BACKENDS
def test_failures_name_the_innermost_node(backend):
    model = parse(
        """g (bool[?] flag, int64[1] at, float[3] x) => (float[1] y) {
            [choose] y = If(flag) <then_branch = yes () => (float[1] a) { [pick] a = Gather(x, at) },
                                   else_branch = no () => (float[1] b) { b = ReduceSum(x) }>
        }"""
    )
    session = gw.compile(model, backend)
    with pytest.raises(gw.GraphweldError, match="pick"):
        session.run({"flag": [True], "at": [3], "x": [1, 2, 3]})
    with pytest.raises(gw.GraphweldError, match=r"'choose'.*one element"):
        session.run({"flag": [True, True], "at": [0], "x": [1, 2, 3]})
    assert session.run({"flag": [False], "at": [3], "x": [1, 2, 3]})["y"] == 6


def test_a_lone_comparison_that_chooses_a_branch_needs_no_plan():
    model = parse(
        """g (int64 rate, float[2] x) => (float[2] y) {
            fast = Equal(rate, high)
            y = If(fast) <then_branch = a () => (float[2] p) { p = Neg(x) },
                          else_branch = b () => (float[2] q) { q = Abs(x) }>
        }""",
        high=np.int64(16000),
    )
    session = gw.compile(model)
    assert session.placement()[0].tier == "host"
    for rate, expected in (16000, [-1, 2]), (8000, [1, 2]):
        assert session.run({"rate": rate, "x": [1, -2]})["y"].tolist() == expected
