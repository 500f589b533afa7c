"""The experimental operators of old models."""

import numpy as np
import onnx.parser
import pytest

import graphweld as gw
from tests.operators.oracle import normal
from tests.peer import run_peer

FEEDS = {"x": 3 * normal(2, 3, 6, 7), "starts": np.array([1, -4]), "ends": np.array([5, 99])}


def model_of(text, opset=8):
    imports = f'["" : {opset}, "com.microsoft.nchwc" : 1]'
    ports = "(float[n,3,6,7] x, int64[2] starts, int64[2] ends) => (float[a,b,c,d] y) <int64[2] axes = {2, 3}>"
    return onnx.parser.parse_model(f"<ir_version: 4, opset_import: {imports}> old {ports} {{ y = {text} }}")


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "text",
    [
        "Affine<alpha=2.0, beta=-1.0>(x)",
        "Affine(x)",
        "Scale<scale=0.25>(x)",
        "ScaledTanh<alpha=1.5, beta=0.5>(x)",
        "ParametricSoftplus<alpha=1.5, beta=20.0>(x)",
        "ThresholdedRelu<alpha=0.5>(x)",
        "ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0]>(x)",
        "Crop<border=[1, 2, 3, 0]>(x)",
        "Crop<border=[1, 2, 0, 0], scale=[3, 5]>(x)",
        "DynamicSlice(x, starts, ends, axes)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, axes, axes, axes)",
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<across_channels=1>(x)",
        "MeanVarianceNormalization<normalize_variance=0>(x)",
    ],
)
def test_the_answer_is_onnxruntime_s(text, opset):
    model = model_of(text, opset)
    (right,) = run_peer(model, FEEDS)
    for settings in ({}, {"backend": []}):
        got = gw.compile(model, **settings).run(FEEDS)["y"]
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ImageScaler<bias=[1.0, 2.0]>(x)", "a channel for each of its 2 biases"),
        ("Crop<border=[1, 2]>(x)", "four borders"),
        ("Crop<border=[1, 2, 0, 0], scale=[5, 5]>(x)", "at least 7 by 6 pixels"),
        ("ScaledTanh<alpha=1.5>(x)", "needs the attribute 'beta'"),
        ("com.microsoft.nchwc.ReorderInput(x)", "save it again with graph_optimization_level ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_cannot_run_says_why(text, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.compile(model_of(text))
