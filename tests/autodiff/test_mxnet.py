import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.formats.mxnet.params import read_params
from tests.formats.mxnet.recorded import unpack
from tests.formats.mxnet.writing import graph, normal, write


@pytest.mark.parametrize("case", ["gluon/lstm_with_states", "layers/gru", "layers/dense"])
def test_each_weight_keeps_its_name_and_shape(case, tmp_path):
    recording = unpack(case, tmp_path)
    model = gw.load(recording.symbol, shapes=recording.ranks)
    weights = {name: value for name, value in model.graph.initializers.items() if not name.startswith("constant")}
    stored = {name.split(":")[-1]: array for name, array in read_params(recording.params).items()}
    assert {name: tuple(value.shape) for name, value in weights.items()} == {k: v.shape for k, v in stored.items()}
    results, ends = gw.compile(gw.grad(model, list(stored))).run(recording.feeds), []
    steps = {name: normal(*array.shape) / 1000 for name, array in stored.items()}
    for sign in (1, -1):
        for name, value in weights.items():
            value.const_value = ir.tensor(stored[name] + sign * steps[name], name=name)
        ends.append(sum(each.sum(dtype=float) for each in gw.compile(model).run(recording.feeds).values()))
    change = sum((results[f"{name}_grad"] * step).sum() for name, step in steps.items())
    assert change == pytest.approx((ends[0] - ends[1]) / 2, rel=5e-3)


def test_a_weight_that_is_also_read_transposed(tmp_path):
    steps = ("h", "dot", "data w", {}), ("y", "dot", "h w", {"transpose_b": "True"})
    x, w = normal(2, 3), normal(3, 4)
    model = gw.load(write(tmp_path, graph(*steps), {"arg:w": w}), shapes={"data": [2, 3]})
    outer = x.T @ np.ones((2, 3), np.float32)
    np.testing.assert_allclose(gw.compile(gw.grad(model, "w")).run({"data": x})["w_grad"], (outer + outer.T) @ w, 1e-5)


@pytest.mark.parametrize(
    ("op", "attributes", "factor"), [("BlockGrad", {}, 0), ("_contrib_gradientmultiplier", {"scalar": "-2"}, -2)]
)
def test_a_gradient_is_stopped_or_scaled(op, attributes, factor, tmp_path):
    steps = ("e", "exp", "data", {}), ("held", op, "e", attributes), ("y", "elemwise_mul", "held data", {})
    document = graph(*steps, ("s", "sin", "data", {}), ("z", op, "s", attributes), heads=["y", "z"])
    x, model = normal(5), gw.load(write(tmp_path, document, {}), shapes={"data": [5]})
    gw.save(gw.partition(model, "cpu"), tmp_path / "parted.onnx")
    for source in (model, tmp_path / "parted.onnx"):
        gradient = gw.compile(gw.grad(source, "data")).run({"data": x})["data_grad"]
        np.testing.assert_allclose(gradient, np.exp(x) + factor * (x * np.exp(x) + np.cos(x)), rtol=1e-5, atol=1e-6)
