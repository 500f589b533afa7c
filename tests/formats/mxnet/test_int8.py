"""Quantized models against what MXNet computed with exact int8 products."""

import numpy as np
import onnx_ir as ir
import pytest

import graphweld as gw
from graphweld.formats.mxnet import load_mxnet
from tests.formats.mxnet.recorded import assert_agree, cases, run_in_onnxruntime, unpack


def cut_into_layers(model, recording):
    """Make each layer an output, and give its readers MXNet's own result, so that no rounding is carried on."""
    feeds = dict(recording.feeds)
    model.graph.outputs.clear()
    for value in [value for node in model.graph for value in node.outputs if value.name in recording.layers]:
        expected = recording.layers[value.name]
        value.dtype, value.shape = ir.DataType.from_numpy(expected.dtype), ir.Shape(expected.shape)
        model.graph.outputs.append(value)
        if value.uses():
            given = ir.Value(name=f"given_{value.name}", type=value.type, shape=value.shape)
            model.graph.inputs.append(given)
            feeds[given.name] = recording.layers[value.name]
            for node, index in list(value.uses()):
                node.replace_input_with(index, given)
    return feeds


def run_in_graphweld(model, feeds):
    return list(gw.compile(model).run(feeds).values())


@pytest.mark.parametrize("run", [run_in_graphweld, run_in_onnxruntime])
@pytest.mark.parametrize("case", cases("int8"))
def test_each_layer_gives_mxnets_integers(case, run, tmp_path):
    recording = unpack(case, tmp_path)
    model = load_mxnet(recording.symbol, shapes=recording.shapes, outputs=list(recording.layers))
    feeds = cut_into_layers(model, recording)
    outputs = dict(zip((value.name for value in model.graph.outputs), run(model, feeds), strict=True))
    assert set(outputs) == set(recording.layers)
    faults = []
    for name, output in outputs.items():
        expected = recording.layers[name]
        assert (output.dtype, output.shape) == (expected.dtype, expected.shape), name
        errors = np.abs(output.astype(float) - expected)
        if expected.dtype.kind == "f":
            agrees = errors.max() <= 2e-6 * np.abs(expected).max()
        else:  # a value on a tie may round the other way
            agrees = errors.max() <= 1 and errors.sum() <= 1
        if not agrees:
            faults.append(f"{name}: {np.count_nonzero(errors)} of {errors.size} differ, by up to {errors.max()}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("case", cases("int8"))
def test_whole_models_agree_with_mxnet(case, tmp_path):
    recording = unpack(case, tmp_path)
    model = gw.load(recording.symbol, shapes=recording.ranks)
    # Later layers carry on a tie that rounded the other way.
    assert_agree(model, run_in_graphweld(model, recording.feeds), recording.outputs, 0.03)


@pytest.mark.parametrize("case", ["int8/residual", "int8/channel_wise", "int8/attention"])
def test_quantized_layers_read_dequantized_int8_weights(case, tmp_path):
    model = gw.load(unpack(case, tmp_path).symbol)
    products = [node for node in model.graph if node.op_type in ("Conv", "Gemm", "MatMul")]
    layers = [node for node in products if "selfatt" not in node.name]
    assert len(layers) >= 2
    for layer in layers:
        data, weight = (value.producer() for value in layer.inputs[:2])
        assert data.op_type == weight.op_type == "DequantizeLinear"
        assert weight.inputs[0].const_value.numpy().dtype == np.int8


def test_quantized_attention_is_one_step(tmp_path):
    steps = gw.compile(unpack("int8/attention", tmp_path).symbol).placement()
    (step,) = (step for step in steps if any(name.startswith("softmax") for name in step.nodes))
    assert any("selfatt_qk" in name for name in step.nodes)
    assert any("selfatt_valatt" in name for name in step.nodes)
