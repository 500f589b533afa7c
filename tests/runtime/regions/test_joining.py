import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.movement.copy import Copier
from tests.kernels.support import assert_close, build
from tests.operators.oracle import normal
from tests.peer import run_peer

WEIGHTS = {"one": normal(20, 20, 1, 1), "three": normal(20, 20, 3, 3), "wide": normal(40, 20, 1, 1)}
WEIGHTS |= {"two": normal(20, 5, 2, 2), "stem": normal(20, 3, 3, 3), "last": normal(64, 64, 3, 3)}
WEIGHTS |= {"lift": normal(64, 20, 1, 1), "zero": [0], "half": [10], "all": [20], "axis": [1]}
START = "s = Conv<pads=[1,1,1,1]>(x, stem)  a = Conv(s, one)  "
SAME = "<pads=[1,1,1,1]>"


def agree(body, outputs=("y",), sides=(1, 6, 23), **settings):
    every = [{"x": normal(2, 3, side, side + 1)} for side in sides]
    model = build(START + body, every[0], WEIGHTS, outputs)
    session = gw.compile(model, threads=2, **({"disable": ["onednn"]} | settings))
    for feeds in every:
        for got, right in zip(session.run(feeds).values(), run_peer(model, feeds), strict=True):
            assert_close(got, right, 1e-4)


@pytest.fixture
def copies(monkeypatch):
    """The numbers of channels that get copied."""
    seen, call = set(), Copier.call
    monkeypatch.setattr(Copier, "call", lambda self, *pair: seen.add(pair[1].shape[1]) or call(self, *pair))
    return seen


@pytest.mark.parametrize(
    "body",
    [
        "b = Conv(a, one)  c = Conv(b, one)  j = Concat<axis=1>(c, s, a, b)",
        f"l = Conv(a, lift)  b = Conv{SAME}(l, last)  j = Concat<axis=-3>(b, a)",
        "w = Conv(a, wide)  l, r = Split<axis=1,num_outputs=2>(w)  b = Conv(r, one)  j = Concat<axis=1>(a, l, r, b)",
        "u = ConvTranspose<strides=[2,2]>(a, two)  v = ConvTranspose<strides=[2,2]>(s, two)  j = Concat<axis=1>(u, v)",
        "l = Slice(a, zero, half, axis)  r = Slice(a, half, all, axis)  j = Concat<axis=1>(s, l, r)",
    ],
)
def test_layers_write_straight_into_a_concat(body, copies):
    agree(f"{body}  y = GlobalAveragePool(j)")
    assert not copies
    agree(f"{body}  y = Identity(j)")


def test_the_switch_brings_the_copies_back(copies):
    agree("j = Concat<axis=1>(s, a)  y = GlobalAveragePool(j)", disable=["concat_in_place"])
    assert copies == {20}


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat<axis=1>(a, s, a)",
        "y = Concat<axis=2>(a, s)",
        f"b = Conv{SAME}(a, three)  e = Sigmoid(a)  y = Concat<axis=1>(e, b, a)",
        "j = Concat<axis=1>(a, s)  k = Concat<axis=1>(s, a)  y = Sub(j, k)",
        "j = Concat<axis=1>(a, s)  b = Conv(a, one)  y = Concat<axis=1>(j, b)",
        "w = Conv(a, wide)  l, r = Split<axis=1,num_outputs=2>(w)  y = Concat<axis=1>(r, a, l)",
        "l = Slice(a, zero, half, axis)  r = Slice(a, half, all, axis)  y = Concat<axis=1>(r, l, s)",
    ],
)
def test_parts_that_cannot_be_in_place_are_copied(body):
    agree(body, outputs=("y", "a"))


def test_parts_that_do_not_fit_are_refused():
    feeds = {"x": normal(1, 3, 6, 6)}
    session = gw.compile(build(START + "b = Conv(a, three)  y = Concat<axis=1>(a, b)", feeds, WEIGHTS))
    with pytest.raises(gw.GraphweldError, match="Concat"):
        session.run(feeds)


def test_a_part_keeps_its_place_when_another_is_planned_again():
    every = [{"x": normal(1, 3, 5, 5), "z": np.ones((count, 20, 5, 5), np.float32)} for count in (1, 2, 3, 4)]
    body = START + "m = ReduceSum(z, first)  b = Conv(m, one)  j = Concat<axis=1>(b, a)  y = Relu(j)"
    model = build(body, every[0], WEIGHTS | {"first": [0]})
    session = gw.compile(model)
    for feeds in every:
        assert_close(session.run(feeds)["y"], *run_peer(model, feeds))
