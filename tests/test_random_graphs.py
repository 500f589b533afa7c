"""Optimized results against ONNX Runtime's unoptimized ones. `GRAPHWELD_TEST_SEEDS=5000` tries more graphs."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from tests.backends.cpu.cases import assert_same
from tests.peer import run_peer
from tests.random_graphs import RandomGraph

SEEDS = range(int(os.environ.get("GRAPHWELD_TEST_SEEDS", "25")))


@pytest.mark.parametrize("seed", SEEDS)
def test_keeps_the_answers(seed):
    graph = RandomGraph(seed)
    model, feeds = graph.model(), graph.feeds
    expected = run_peer(model, feeds)

    parted = ir.to_proto(gw.partition(model, "cpu"))
    onnx.checker.check_model(parted)
    assert_same(run_peer(parted, feeds), expected)

    session = gw.compile(model, threads=1 + seed % 2)
    given = {name: array.copy() for name, array in feeds.items()}
    first = session.run(given)
    session.run({name: np.asarray(-array) for name, array in feeds.items()})
    assert_same(first.values(), expected)
    assert_same(given.values(), feeds.values())
