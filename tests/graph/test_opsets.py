import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.graph.opsets import obstacle_to_raising, update_opset
from tests.backends.cpu_quantize.checking import build
from tests.peer import as_proto, run_peer
from tests.small_models import normal


def old(opset, nodes, rank=4):
    constants = {"up": np.array([1, 1, 2, 1.5], np.float32), "down": np.array([1, 1, 0.6, 0.6], np.float32)}
    graph = f"g (float[1, 2, 5, 6] x) => (float[{', '.join('?' * rank)}] y) {{ {nodes} }}"
    return build(graph, opset, **constants, none=normal(0), two=normal(2) ** 2, sizes=np.array([1, 2, 3, 9]))


@pytest.mark.parametrize(
    ("opset", "nodes", "rank"),
    [
        (9, "y = Clip<max = 0.5>(x)", 4),
        (9, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 3.0>(x)", 4),
        (9, "y = Slice<starts = [1], ends = [-1], axes = [3]>(x)", 4),
        (9, "y, places = TopK<k = 2>(x)", 4),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(x)", 4),
        (9, 'y = Upsample<mode = "linear">(x, up)', 4),
        (10, "y = Resize(x, up)", 4),
        (10, "y = Resize(x, down)", 4),
        (11, "y = Resize(x, none, none, sizes)", 4),
        (7, "d = Dropout<ratio = 0.3>(x)  y = BatchNormalization<spatial = 1>(d, two, two, two, two)", 4),
        (11, "y = Softmax(x)", 4),
        (11, "y = LogSoftmax<axis = 3>(x)", 4),
        (11, "y = Hardmax<axis = -2>(x)", 4),
        (12, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)", 2),
        (12, "a = Squeeze(x)  b = Unsqueeze<axes = [3]>(a)  y, rest = Split<axis = 1, split = [2, 3]>(b)", 4),
    ],
)
def test_raising_keeps_the_meaning(opset, nodes, rank):
    original, feeds = old(opset, nodes, rank), {"x": normal(1, 2, 5, 6)}
    model = gw.load(original)
    assert update_opset(model) and model.opset_imports[""] == 13
    onnx.checker.check_model(as_proto(model), full_check=True)
    np.testing.assert_allclose(run_peer(model, feeds)[0], run_peer(original, feeds)[0], atol=1e-6)


def test_what_cannot_be_raised_is_left_and_named():
    model = gw.load(old(7, "y = BatchNormalization<spatial = 0>(x, two, two, two, two)"))
    assert "'y_node'" in obstacle_to_raising(model)
    assert not update_opset(model) and model.opset_imports[""] == 7
