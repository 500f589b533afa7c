import numpy as np
import pytest

import graphweld as gw
from graphweld.runtime.regions.plan import Plan
from graphweld.runtime.regions.planner import SegmentPlanner
from tests.kernels.support import assert_close, build
from tests.operators.oracle import normal
from tests.peer import run_peer

LAYERS = 3
LENGTHS = [1, 2, 3, 17, 0, 16, 4000, 5, 3, 17, 1, 4000]


def decoder(between="Identity(a{n})"):
    layer = """q{n} = MatMul(x{n}, w{n})  c{n} = Concat<axis=0>(past{n}, q{n})  t{n} = Transpose(c{n})
        s{n} = MatMul(q{n}, t{n})  p{n} = Softmax(s{n})  a{n} = MatMul(p{n}, c{n})  b{n} = BETWEEN
        m{n} = MatMul(b{n}, w{n})  x{next} = Tanh(m{n}) """.replace("BETWEEN", between)
    constants = {f"w{n}": normal(24, 24, seed=n) / 5 for n in range(LAYERS)} | {"one": np.int64(1)}
    body = "".join(layer.format(n=n, next=n + 1) for n in range(LAYERS))
    return build(body, step(1), constants, outputs=(f"x{LAYERS}", "c0", "t1", "b1"))


def step(length, tokens=1):
    return {"x0": normal(tokens, 24, seed=length)} | {f"past{n}": normal(length, 24, seed=n) for n in range(LAYERS)}


def agree(model, every):
    session = gw.compile(model, threads=2)
    for feeds in every:
        for got, right in zip(session.run(feeds).values(), run_peer(model, feeds), strict=True):
            assert_close(got, right, 1e-4)


@pytest.mark.parametrize("between", ["Identity(a{n})", "CumSum(a{n}, one)"])
def test_new_and_earlier_plans_stay_right_as_a_cache_grows(between):
    agree(decoder(between), [*map(step, LENGTHS), step(4000, 3), step(6, 3), step(7), step(8), step(2)])


@pytest.fixture
def plans_made(monkeypatch):
    made, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *arguments: made.append(1) or make(*arguments))
    return made


def test_one_plan_serves_a_growing_cache(plans_made):
    agree(decoder(), [step(length) for length in range(100, 140)])
    assert len(plans_made) == 2


def test_masks_and_views_that_follow_the_length_need_no_new_plan(plans_made):
    body = """c = Concat<axis=1>(past, x)  n = Shape<start=1, end=2>(c)  t = Squeeze(n)  r = Range(zero, t, one)
        odd = Mod(r, two)  m = Cast<to=1>(odd)  wide = Concat<axis=0>(lead, n, width)  u = Unsqueeze(c, first)
        e = Expand(u, wide)  s = Slice(table, start, n)  a = Add(e, s)  p = Transpose<perm=[0,1,3,2]>(a)
        q = Mul(p, m)  flat = Concat<axis=0>(rest, n)  y = Reshape(q, flat)"""
    constants = {"zero": 0, "one": 1, "two": 2, "lead": [2, 3], "width": [5], "first": [0], "start": [0], "rest": [-1]}
    feeds = [{"x": normal(3, 1, 5), "past": normal(3, length, 5, seed=length)} for length in range(40, 63)]
    agree(build(body, feeds[0], constants | {"table": normal(64, 5)}), feeds)
    assert len(plans_made) == 2


def test_a_plan_is_not_used_past_what_it_assumed():
    body = "c = Concat<axis=0>(past, x)  w = Slice(c, window, end)  e = Exp(w)  y = ReduceMean(e)"
    feeds = [{"x": normal(1, 6), "past": normal(length, 6, seed=length)} for length in (*range(2, 20), 9, 1, 0, 30)]
    agree(build(body, feeds[0], {"window": [-12], "end": [2**62]}, outputs=("y", "e")), feeds)


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_stay_right_as_one_input_grows(seed):
    random = np.random.default_rng(seed)
    steps = [
        "Exp({})", "Softmax<axis=0>({})", "Softmax({})", "Transpose({})", "Concat<axis=0>({0}, {0})",
        "Slice({}, one, last)", "Slice({}, last, start, axis, back)", "ReduceMean({}, one)", "Pad({}, pads)",
        "Tile({}, twice)", "Add({0}, {0})", "Reshape({}, column)", "CumSum({}, zero)", "Gather<axis=1>({}, last)",
    ]  # fmt: skip
    body = "v0 = Concat<axis=0>(past, x)  " + "  ".join(
        f"v{at + 1} = {steps[pick].format(f'v{at}')}" for at, pick in enumerate(random.integers(len(steps), size=4))
    )
    constants = {"one": [1], "last": [-1], "start": [-99], "axis": [0], "back": [-2], "pads": [1, 0, 2, 1], "zero": 0}
    lengths = 9, 10, 11, 12, 17, 16, 8, 70, 71, 72, 12
    feeds = [{"x": normal(1, 7) / 9, "past": normal(length, 7, seed=length) / 9} for length in lengths]
    agree(build(body, feeds[0], constants | {"twice": [2, 1], "column": [-1, 1]}, outputs=("v4", "v2")), feeds)


def test_an_empty_cache_stays_off_the_host(monkeypatch):
    monkeypatch.setattr(SegmentPlanner, "_on_host", None)
    agree(decoder(), [step(0, 5), step(5), step(0, 2)])


def test_a_size_that_is_read_as_a_number_reaches_its_readers():
    feeds = [{"x": normal(3, 20), "past": normal(length)} for length in (1, 2, 3, 4, 2)]
    agree(build("n = Shape(past)  f = Cast<to=1>(n)  m = Mul(x, f)  y = Softmax(m)", feeds[0]), feeds)


def test_a_copy_that_two_nodes_share_outlives_a_change_in_the_first():
    feeds = [{"x": normal(6, 20), "past": normal(length, 1, 6)} for length in (1, 2, 3, 0, 4)]
    body = "t = Transpose(x)  a = Add(t, past)  y = Softmax(a)  z = LogSoftmax(t)"
    agree(build(body, feeds[0], outputs=("y", "z")), feeds)


def test_a_refused_input_leaves_nothing_behind():
    model = decoder()
    session = gw.compile(model)
    for length in (1, 2, 3):
        session.run(step(length))
    with pytest.raises(gw.GraphweldError):
        session.run(step(4) | {"past1": normal(4, 23)})
    assert_close(session.run(step(5))[f"x{LAYERS}"], run_peer(model, step(5))[0], 1e-4)


def test_a_product_whose_rows_grow_keeps_its_plan(plans_made):
    feeds = [{"x": normal(1, 24), "past": normal(length, 24, seed=length)} for length in range(13, 19)]
    agree(build("c = Concat<axis=0>(past, x)  y = MatMul(c, w)", feeds[0], {"w": normal(24, 8)}), feeds)
    assert len(plans_made) <= 3
