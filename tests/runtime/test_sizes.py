import numpy as np
import pytest

import graphweld as gw
from tests.runtime.models import parse


@pytest.mark.parametrize("backend", ["cpu", []])
@pytest.mark.parametrize(
    "nodes",
    [
        "[huge] a = Expand(x, i)",
        "[huge] a = Tile(x, i)",
        "[huge] a = ConstantOfShape(i)",
        '[huge] a = Resize(x, "", "", i)',
        "pads = Concat<axis = 0>(i, i) [huge] a = Pad(x, pads)",
        "n = ReduceProd<keepdims = 0>(i) [huge] r = Range(one, n, one) a = Cast<to = 1>(r)",
        "n = ReduceProd(i) [huge] a = OneHot(i, n, pair)",
    ],
)
def test_a_size_past_the_machines_memory_is_refused_before_allocating(backend, nodes):
    text = f"g (float[1, 1] x, int64[2] i) => (float y) {{ {nodes} y = ReduceSum<keepdims = 0>(a) }}"
    session = gw.compile(parse(text, one=1, pair=np.float32([0, 1])), backend)
    with pytest.raises(gw.GraphweldError, match=r"huge.*this machine's"):
        session.run({"x": [[1]], "i": [2**23, 2**23]})
    assert session.run({"x": [[1]], "i": [2, 2]})["y"] >= 0


def test_resize_refuses_before_it_builds_its_tables():
    text = 'g (float[2, 2] x, int64[2] i) => (float[?, ?] y) { [huge] a = Resize(x, "", "", i) y = Relu(a) }'
    with pytest.raises(gw.GraphweldError, match=r"huge.*limit"):
        gw.compile(parse(text)).run({"x": [[1, 2], [3, 4]], "i": [2**27, 0]})
