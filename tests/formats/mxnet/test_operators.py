"""Every translation against what real MXNet computed."""

import json

import numpy as np
import pytest

import graphweld as gw
from tests.formats.mxnet.recorded import assert_agree, cases, run_in_onnxruntime, unpack
from tests.formats.mxnet.writing import graph, normal, write

CASES = cases("tensors", "layers", "numpy", "gluon", "mxnet2", "storage", "models")
CASES.remove("models/inner_outputs")


def tolerance(case):
    # A sum that lands on a tie may round to the next of 255 steps, and later layers carry that on.
    return 0.03 if "int8" in case else 2e-5


@pytest.mark.parametrize("sizes", ["ranks", "shapes"])
@pytest.mark.parametrize("case", CASES)
def test_the_translation_agrees_with_mxnet_in_onnxruntime(case, sizes, tmp_path):
    recording = unpack(case, tmp_path)
    model = gw.load(recording.symbol, shapes=getattr(recording, sizes))
    assert_agree(model, run_in_onnxruntime(model, recording.feeds), recording.outputs, tolerance(case))


@pytest.mark.parametrize(
    "case",
    [
        *("gluon/lstm", "gluon/foreach_cell", "gluon/while_2", "gluon/cond_else", "gluon/optimize_for"),
        *("layers/box_nms", "layers/roi_pooling", "tensors/boolean_mask"),
        *("tensors/masked_attention", "models/multi_proposal", "models/faster_rcnn"),
    ],
)
def test_graphweld_agrees_with_mxnet(case, tmp_path):
    recording = unpack(case, tmp_path)
    model = gw.load(recording.symbol, shapes=recording.ranks)
    outputs = gw.compile(model).run(recording.feeds)
    assert_agree(model, list(outputs.values()), recording.outputs, tolerance(case))


def test_gluonnlp_attention_becomes_one_group(tmp_path):
    recording = unpack("tensors/masked_attention", tmp_path)
    document = json.loads(recording.symbol.read_text())
    recording.symbol.write_text(json.dumps(document | {"heads": document["heads"][:1]}))
    steps = gw.compile(recording.symbol, shapes=recording.ranks).placement()
    assert any(sum("batch_dot" in name for name in step.nodes) >= 2 for step in steps)


def run(tmp_path, op, attributes, x, **options):
    model = gw.load(write(tmp_path, graph(("n", op, "x", attributes), **options)), shapes={"x": x.shape})
    return run_in_onnxruntime(model, {"x": x})[0]


def test_rrelu_uses_its_mean_slope(tmp_path):
    x = normal(2, 3)
    np.testing.assert_allclose(
        run(tmp_path, "LeakyReLU", {"act_type": "rrelu"}, x), np.where(x > 0, x, x * 0.2295), 1e-6
    )


def test_dropout_in_mode_always_still_drops(tmp_path):
    result = run(tmp_path, "Dropout", {"mode": "always", "axes": "(1,)"}, np.ones((200, 3), np.float32))
    assert set(np.unique(result)) == {0, 2}
    assert (result == result[:, :1]).all()


def test_argmax_over_axis_minus_one_was_over_everything_before_0_9_5(tmp_path):
    x = normal(2, 3)
    assert run(tmp_path, "argmax", {"axis": "-1"}, x, version=904).tolist() == [x.argmax()]
    assert run(tmp_path, "argmax", {"axis": "-1"}, x, version=905).tolist() == x.argmax(-1).tolist()
