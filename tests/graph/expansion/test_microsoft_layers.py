import numpy as np
import pytest

import graphweld
from tests.graph.support import assert_close, check_expanded, operators, parse, prepared
from tests.peer import run_peer
from tests.small_models import normal

OPSETS = pytest.mark.parametrize("opset", [11, 23])
X = normal(2, 5, 8)
SCALE, SHIFT, BIAS = normal(3, 8)


@OPSETS
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
    ],
)
def test_gelu_family(op_type, inputs, attributes, opset):
    check_expanded(op_type, inputs, [3], opset, **attributes)


@OPSETS
@pytest.mark.parametrize("rest", [[], [SHIFT], [SHIFT, BIAS], [None, BIAS]])
def test_skip_layer_norm(rest, opset):
    check_expanded("SkipLayerNormalization", [X, X[::-1] * 2, SCALE, *rest], [3, None, None, 3], opset, epsilon=0.1)


@OPSETS
def test_simplified_norms(opset):
    check_expanded("SkipSimplifiedLayerNormalization", [X, X[::-1] * 2, SCALE, BIAS], [3, None, None, 3], opset)
    check_expanded("SimplifiedLayerNormalization", [X, SCALE], [3], opset, domain="", epsilon=0.1)
    check_expanded("SimplifiedLayerNormalization", [X, normal(5, 8)], [3], opset, domain="", axis=1)


@OPSETS
@pytest.mark.parametrize("given", ["tokens", "segments and mask", "positions"])
def test_embed_layer_norm(given, opset):
    tokens = np.array([[1, 5, 2, 0], [3, 3, 0, 0]], np.int32)
    inputs = [tokens, None, normal(6, 8), normal(7, 8), None, SCALE, SHIFT]
    if given != "tokens":
        inputs[1], inputs[4] = tokens % 2, normal(2, 8)
        inputs.append((tokens > 0).astype(np.int32))
    if given == "positions":
        inputs.append(tokens + 1)
    check_expanded("EmbedLayerNormalization", inputs, [3, 1, 3], opset, constants=range(2, 7))


@pytest.mark.parametrize("opset", [10, 20])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", None), ("Tanh", None), ("LeakyRelu", [0.3]), ("Clip", [-0.5, 0.7]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_conv_adds_before_the_activation(activation, parameters, opset):
    inputs = [normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(4), normal(2, 4, 5, 5)]
    attributes = {"activation": activation, "activation_params": parameters, "pads": [1] * 4}
    check_expanded("FusedConv", inputs, [4], opset, constants=[1, 2], **attributes)


def test_fused_gemm():
    attributes = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1, "alpha": 0.5}
    check_expanded("FusedGemm", [normal(3, 8), normal(4, 8), normal(4)], [2], 13, **attributes)


@pytest.mark.parametrize(
    "flags", ["transA", "transB", "transBatchA", "transBatchB transB", "transBatchA transA transB"]
)
def test_fused_matmul(flags):
    left, right = normal(2, 3, 3, 3, 3)
    check_expanded("FusedMatMul", [left, right], [4], 13, alpha=0.5, **dict.fromkeys(flags.split(), 1))


def test_float16_operands_are_widened_first():
    inputs = [array.astype(np.float16) for array in (X, X[::-1] * 2, SCALE, SHIFT)]
    model = check_expanded("SkipLayerNormalization", inputs, [3], 17, constants=[2, 3], tolerance=4e-3)
    assert operators(model) == {"Cast": 3, "Add": 1, "LayerNormalization": 1}


def test_a_variant_that_is_not_covered_stays():
    text = """(float[2,8] x, float[8] g) => (float[2,8] y, float[2,1] mean) {
        y, mean = com.microsoft.SkipLayerNormalization<novel=1>(x, x, g) }"""
    assert operators(prepared(parse(text))) == {"SkipLayerNormalization": 1}


def test_an_optimized_layer_fuses_again():
    model = parse(
        """(float[batch,tokens,8] x, int32[batch,tokens] mask) => (float[batch,tokens,8] y) {
            a = com.microsoft.Attention<num_heads=2>(x, w, b, mask)
            n = com.microsoft.SkipLayerNormalization(a, x, scale, shift)
            m = MatMul(n, v)
            y = com.microsoft.BiasGelu(m, shift) }""",
        opset=12,
        **{"w": normal(8, 24), "b": normal(24), "v": normal(8, 8), "scale": SCALE, "shift": SHIFT},
    )
    feeds = {"x": X, "mask": np.array([[1, 1, 1, 0, 0], [1] * 5], np.int32)}
    session = graphweld.compile(model, threads=1)
    assert_close(session.run(feeds).values(), run_peer(model, feeds), 1e-4)
    assert {"attention", "dense"} <= {step.property for step in session.placement()}
