"""Seeded inputs of every kind give a result or a GraphweldError, under caps on memory and time."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from tests.runtime.models import assert_close, convolutional, encoder, encoder_feeds, floats, parse

EXTREMES = [0, 1, -1, 2, 3, 7, -7, 50, 2**31 - 1, -(2**31), 2**32, 2**40, 2**63 - 1, -(2**63)]
ODDITIES = [None, "text", b"\0", {}, [], [[1], [1, 2]], object(), 1j, 2**70, [None], np.zeros(2, "i4,f4"), range(3)]
DTYPES = ["bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64", ">f4", "complex64", "U4"]

# In each, the values of `i` decide an address or a size.
CONTROLLED = [
    ("y = Gather<axis = 1>(a, i)", [1, 0]),
    ("j = Unsqueeze(i, zero) y = GatherElements<axis = 1>(a, j)", [1, 0]),
    ("y = GatherND(a, i)", [1, 0]),
    ("y = Reshape(a, i)", [3, 4]),
    ("y = Expand(a, i)", [2, 4, 3]),
    ("y = Tile(a, i)", [2, 1]),
    ("y = Pad(a, i)", [1, 0, 0, 2]),
    ('y = Pad<mode = "reflect">(a, i)', [1, 0, 0, 2]),
    ("y = Slice(a, i, far)", [1, 0]),
    ("y = Slice(a, far, near, both, i)", [-1, -2]),
    ("y, rest = Split(a, i)", [1, 3]),
    ("y, at = TopK(a, i)", [2]),
    ('y = Resize<mode = "linear">(a, "", "", i)', [4, 6]),
    ("c = ConstantOfShape(i) y = Add(c, a)", [4, 3]),
    ("y = ReduceSum(a, i)", [1]),
    ("k = Squeeze(i) r = Range(start, k, step) y = Cast<to = 1>(r)", [5]),
]


def cases():
    yield encoder(), encoder_feeds(2, 5)
    yield convolutional(), {"image": floats(1, 3, 6, 6)}
    for nodes, values in CONTROLLED:
        text = f"g (float[n, m] x, int64[k] i) => (float[] out) {{ a = Relu(x) {nodes} out = Neg(y) }}"
        model = parse(text, zero=[0], both=[0, 1], far=[99, 99], near=[-99, -99], start=0, step=1)
        yield model, {"x": floats(4, 3), "i": np.array(values)}


def mutate(array, rng):
    def pick(items):
        return items[rng.integers(len(items))]

    change = rng.integers(8)
    if change == 0:
        return pick(ODDITIES)
    if change == 1:
        return array.astype(pick(DTYPES))
    if change == 2:
        return np.resize(array, rng.integers(0, 7, rng.integers(5)))
    if change == 3:
        return np.resize(array, [pick([size, size, 0, 1, size + 1, 33]) for size in array.shape])
    if change == 4:
        return pick([array.T, array[::-1], np.broadcast_to(array[:1], array.shape), array.tolist()])
    array = array.copy()
    for _ in range(rng.integers(1, 3)):
        array.flat[rng.integers(array.size)] = pick(EXTREMES if array.dtype.kind == "i" else [np.nan, np.inf, -3e38])
    return array


def fuzz(seed, rounds):
    rng, outcomes = np.random.default_rng(seed), set()
    for model, feeds in cases():
        session = gw.compile(model, threads=2)
        expected = session.run(feeds)
        for _ in range(rounds):
            names = rng.permutation(list(feeds))[: rng.integers(1, 3)]
            mutated = feeds | {str(name): mutate(feeds[name], rng) for name in names}
            print([node.op_type for node in model.graph.node], repr(mutated)[-300:].replace("\n", ""), flush=True)
            try:
                session.run(mutated)
                outcomes.add("result")
            except gw.GraphweldError:
                outcomes.add("refusal")
        assert_close(session.run(feeds), expected)
    assert outcomes == {"result", "refusal"}


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_inputs():
    script = """
import resource
from tests.runtime.test_fuzz import fuzz
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
fuzz(seed=0, rounds=120)
"""
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]}\n{result.stderr}"
