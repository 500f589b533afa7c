import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.graph.shapes import infer_shapes
from graphweld.rules import Builder, Editor, UnknownError, sizes_of
from tests.graph.support import assert_close, parse
from tests.peer import run_peer
from tests.small_models import normal

NEWEST = 23
SCALE = np.linspace(1, 2, 4, dtype=np.float32)

WRITTEN = {
    "arithmetic": lambda build, x: (1 - build.term(x) * 2 / (build.term(x) ** 2 + 1)).value,
    "clip": lambda build, x: build.op("Clip", x, None, 0.25),
    "pad": lambda build, x: build.op("Pad", x, [0, 1, 0, 0, 0, 2], 3.0),
    "slice": lambda build, x: build.slice(x, 2, 1, -1),
    "split": lambda build, x: build.split(x, [1, 2], 1)[1],
    "axes": lambda build, x: build.squeeze(build.unsqueeze(x, [0, 2]), [0]),
    "sum": lambda build, x: build.reduce("ReduceSum", x, [1], keep=False),
    "mean": lambda build, x: build.reduce("ReduceMean", x, [0, 2]),
    "top": lambda build, x: build.ops("TopK", [x, [2]], 2)[0],
    "softmax": lambda build, x: build.op("Softmax", x),
    "inner softmax": lambda build, x: build.op("LogSoftmax", x, axis=1),
    "gelu": lambda build, x: build.op("Gelu", x),
    "tanh gelu": lambda build, x: build.op("Gelu", x, approximate="tanh"),
    "hard swish": lambda build, x: build.op("HardSwish", x),
    "layer norm": lambda build, x: build.op("LayerNormalization", x, SCALE, SCALE, epsilon=0.1),
    "rms norm": lambda build, x: build.op("RMSNormalization", x, np.outer(SCALE[:3], SCALE), axis=1),
    "size": lambda build, x: build.cast(build.size(x, -1), ir.DataType.FLOAT),
    "sizes": lambda build, x: build.cast(build.op("Shape", x, end=2), ir.DataType.FLOAT),
}


def copying(opset):
    model = parse("(float[batch, 3, 4] x) => (float[] y) { y = Identity(x) }", opset)
    infer_shapes(model)
    return model, model.graph.node(0), model.graph.inputs[0]


def written(write, opset):
    model, node, x = copying(opset)
    build = Editor(model, annotated=True).after(node)
    result = write(build, x)
    node.outputs[0].shape = result.shape
    build.finish([result])
    return model


@pytest.mark.parametrize("name", WRITTEN)
def test_the_current_form_means_the_same_in_every_opset(name):
    feeds = {"x": normal(2, 3, 4)}
    expected = run_peer(written(WRITTEN[name], NEWEST), feeds)
    for opset in (9, 10, 11, 13, 18):
        model = written(WRITTEN[name], opset)
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
        assert_close(run_peer(model, feeds), expected)
    assert_close(list(gw.compile(written(WRITTEN[name], 9), []).run(feeds).values()), expected)


@pytest.mark.parametrize("op_type", ["LessOrEqual", "GreaterOrEqual"])
def test_a_comparison_that_the_opset_lacks_is_false_for_nan(op_type):
    feeds = {"x": np.resize(np.array([-1, 0, 1, np.nan], np.float32), (2, 3, 4))}

    def write(build, x):
        return build.cast(build.op(op_type, x, 0.0), ir.DataType.FLOAT)

    assert_close(run_peer(written(write, 11), feeds), run_peer(written(write, NEWEST), feeds))


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda build, x: build.op("Slice", x, [0], [4], [2], [2]), "takes only starts, ends, axes"),
        (lambda build, x: build.op("Clip", x, x), "the min of Clip must be constant"),
        (lambda build, x: build.op("ReduceMax", x, noop_with_empty_axes=1), "cannot reduce along no axes"),
    ],
)
def test_what_the_opset_cannot_say_is_refused(write, reason):
    _, node, x = copying(9)
    with pytest.raises(UnknownError, match=reason):
        write(Builder(node), x)


def test_loose_nodes_are_annotated_and_claim_only_the_models_own_sizes():
    model, node, x = copying(18)
    build = Builder(node)
    turned, flat = build.transpose(x, [2, 0, 1]), build.reshape(x, [-1, 4])
    assert turned.dtype == ir.DataType.FLOAT and sizes_of(turned) == (4, sizes_of(x)[0], 3)
    assert sizes_of(flat) == (None, 4)
    assert len(model.graph) == 1 and turned.producer().graph is None


def test_an_editor_adds_nodes_in_order_under_names_of_their_own():
    model, node, x = copying(18)
    build = Editor(model, annotated=True).before(node)
    node.replace_input_with(0, build.op("Add", build.op("Neg", x, name="x"), 1.0, name="y"))
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    feeds = {"x": normal(2, 3, 4)}
    assert_close(run_peer(model, feeds), [1 - feeds["x"]])
