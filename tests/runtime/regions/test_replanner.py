import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.products.dense import Dense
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


def test_layers_that_do_not_see_the_cache_are_not_planned_again(monkeypatch):
    session = gw.compile(decoder())
    for length in (1, 2):
        session.run(step(length))
    monkeypatch.setattr(Dense, "plan", None)
    assert session.run(step(3))["c0"].shape == (4, 24)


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
