"""Models as other tools quantize them."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import graphweld as gw
from tests.backends.cpu_quantize.checking import build, check, codes, scales
from tests.peer import run_peer
from tests.quantization.models import residual_net, samples, transformer
from tests.small_models import normal

# The weights are uint8 or within 7 bits, because ONNX Runtime's own products saturate on some CPUs.
WEIGHTS = {"w": codes(16, 6) // 2, "ws": scales(6), "wz": codes(6) // 40, "bias": normal(6)}
ROWS = {"x": codes(9, 16, dtype=np.uint8)}
IMAGE = {"x": codes(2, 4, 5, 5, dtype=np.uint8)}


@pytest.mark.parametrize("opset", [10, 18])
def test_qlinear_conv(opset):
    model = build(
        "g (uint8[2, 4, 5, 5] x) => (uint8[2, 6, 3, 3] y) { y = QLinearConv<group = 2>(x, s, u, w, ws, wz, t, u, b) }",
        opset,
        w=codes(6, 2, 3, 3) // 2,
        ws=scales(6),
        wz=np.zeros(6, np.int8),
        b=codes(6).astype(np.int32) * 99,
    )
    assert check(model, IMAGE, 1) == ["conv:1[DQ DQ Conv Q]"]


@pytest.mark.parametrize(
    ("call", "dtype", "group"),
    [
        ("QLinearMatMul(x, s, u, w, ws, wz, t, u)", "uint8", "MatMul Q"),
        ("com.microsoft.QGemm<alpha = 2.0>(x, s, u, w, ws, wz, sums, t, u)", "uint8", "Gemm Q"),
        ("com.microsoft.QGemm(x, s, u, w, ws, wz, sums)", "float", "Gemm"),
        ("com.microsoft.MatMulIntegerToFloat(x, w, s, ws, u, wz, bias)", "float", "MatMul Add"),
    ],
)
def test_products(call, dtype, group):
    sums = codes(6).astype(np.int32) * 99
    model = build(f"g (uint8[9, 16] x) => ({dtype}[9, 6] y) {{ y = {call} }}", **WEIGHTS, sums=sums)
    assert check(model, ROWS, dtype == "uint8") == [f"dense:1[DQ DQ {group}]"]


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("QLinearAdd(x, s, u, x, t, zero, t, u)", "2, 4, 5, 5"),
        ("QLinearMul(x, s, u, x, s, u, t)", "2, 4, 5, 5"),
        ("QLinearSigmoid(x, s, u, t, zero)", "2, 4, 5, 5"),
        ("QLinearLeakyRelu<alpha = 0.2>(x, s, u, t, u)", "2, 4, 5, 5"),
        ("QLinearSoftmax<axis = 1, opset = 13>(x, s, u, fine, zero)", "2, 4, 5, 5"),
        ("QLinearGlobalAveragePool<channels_last = 0>(x, s, u, t, u)", "2, 4, 1, 1"),
        ("QLinearGlobalAveragePool<channels_last = 1>(x, s, u, t, u)", "2, 1, 1, 5"),
        ("QLinearAveragePool<kernel_shape = [3, 3]>(x, s, u, t, u)", "2, 4, 3, 3"),
        ("QLinearConcat<axis = 1>(t, u, x, s, u, x, t, u)", "2, 8, 5, 5"),
    ],
)
def test_onnx_runtimes_own_operators(call, shape):
    graph = f"g (uint8[2, 4, 5, 5] x) => (uint8[{shape}] y) {{ y = com.microsoft.{call} }}"
    assert "QLinear" not in " ".join(check(build(graph, fine=np.array(1 / 256, np.float32)), IMAGE, 1))


@pytest.mark.parametrize(
    ("rest", "group"),
    [
        ("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, bias)", "MatMul Add"),
        ("p = MatMulInteger(q, w, z, wz)  f = Cast<to = 1>(p)  k = Mul(scale, ws)  y = Mul(k, f)", "MatMul"),
        ("p = MatMulInteger(q, w, z, wz)  f = Cast<to = 1>(p)  y = Mul(f, column)", "MatMul Mul"),
    ],
)
def test_dynamic_products(rest, group):
    graph = f"g (float[9, 16] x) => (float[9, 6] y) {{ q, scale, z = DynamicQ(x)  {rest} }}"
    model = build(graph, 11, **WEIGHTS, column=normal(9, 1))
    assert check(model, {"x": normal(9, 16)}) == ["DynamicQ", f"dense:1[DQ DQ {group}]"]


def test_a_product_that_is_wanted_as_integers_stays_exact():
    model = build("g (uint8[9, 16] x) => (int32[9, 6] y) { y = MatMulInteger(x, w, u, wz) }", **WEIGHTS)
    assert check(model, ROWS) == ["MatMulInteger"]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("make", [residual_net, transformer])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtimes_quantizer_writes(make, form, tmp_path):
    source, target, (feeds,) = tmp_path / "float.onnx", tmp_path / "int8.onnx", samples(make, 1)
    model = make()
    del model.opset_import[1]
    onnx.save(model, source)
    types = quantization.QuantType
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=types.QUInt8)
    else:
        settings = {"activation_type": types.QInt8 if form == "QDQ" else types.QUInt8, "reduce_range": True}
        quantization.quantize_static(source, target, Reader([feeds]), quantization.QuantFormat[form], **settings)
    (expected,), session = run_peer(onnx.load(target), feeds), gw.compile(target)
    assert np.linalg.norm(session.run(feeds)["y"] - expected) < 0.02 * np.linalg.norm(expected)
    properties = [step.property for step in session.placement()]
    assert properties.count("quantized_conv") + properties.count("quantized_dense") >= (2 if make is transformer else 6)
