"""What ONNX Runtime's quantizers write beyond plain 8-bit layers. Weights have 7 bits, or its products saturate."""

import numpy as np
import onnx
import pytest

import graphweld as gw
from tests.kernels.support import assert_close, build, kernels_of
from tests.peer import run_peer


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def codes(*shape, dtype="u1"):
    return np.random.default_rng(shape).integers(0, 64, shape).astype(dtype)


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.005, 0.02, shape).astype("f4")


def check(body, feeds, constants, outputs="y", tolerance=1e-5, opset=17):
    """Only the first axis of each input is free."""
    model = build(body, feeds, constants, outputs, opset, domains=["com.microsoft"], fixed_from=1)
    session = gw.compile(model, threads=2)
    assert all(step.tier != "host" or step.kernel == "shape arithmetic" for step in session.placement())
    right = run_peer(model, feeds)
    for results in (session.run(feeds), gw.compile(model, disable=["native"]).run(feeds)):
        for got, expected in zip(results.values(), right, strict=True):
            assert_close(got, expected, tolerance)
    return kernels_of(session)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("direction", "count"), [("reverse", 1), ("bidirectional", 2)])
def test_lstm(direction, count, per_channel):
    """The tolerance is ONNX Runtime's rounding of the hidden state."""
    shape = (count, 24) if per_channel else (count,)
    constants = {"w": codes(count, 5, 24), "r": codes(count, 6, 24), "b": normal(count, 48), "s": scales(*shape)}
    constants |= {"t": scales(*shape) / 2, "z": np.full(shape, 30, "u1"), "n": np.int32([7, 4])}
    node = f'DynamicQuantizeLSTM<hidden_size=6, direction="{direction}">(x, w, r, b, n, h0, , , s, z, t, z)'
    feeds = {"x": normal(7, 2, 5), "h0": normal(count, 2, 6) / 2}
    assert "lstm" in check(f"y, h, c = com.microsoft.{node}", feeds, constants, "yhc", 0.02)


@pytest.mark.parametrize("columns", [(), (1,), (48,)])
@pytest.mark.parametrize(
    ("options", "rest", "outputs"),
    [("", "mask, xz, z", "y"), (", unidirectional=1", ", xz, z, past", "yp"), (", scale=0.1", ", xz", "y")],
)
def test_attention(options, rest, outputs, columns):
    constants = {"w": codes(16, 48, dtype="i1") - 32, "b": normal(48), "s": scales(*columns)}
    constants["z"] = np.full(columns, 2, "i1")
    feeds = {"x": normal(2, 5, 16), "mask": np.int32([[1, 1, 1, 0, 0], [1] * 5]), "past": normal(2, 2, 2, 3, 8)}
    body = f"""q, xs, xz = DynamicQuantizeLinear(x)
        {", ".join(outputs)} = com.microsoft.QAttention<num_heads=2{options}>(q, w, b, xs, s, {rest})"""
    check(body, feeds, constants, outputs, 1e-4)


@pytest.mark.parametrize("has_segments", [False, True])
def test_embeddings(has_segments):
    shapes = {"words": (30, 16), "places": (9, 16), "kinds": (2, 16), "gain": (16,), "shift": (16,)}
    constants = {name: codes(*shape) + len(name) for name, shape in shapes.items()}
    constants |= {f"s{at}": np.float32(0.01 * at + 0.01) for at in range(5)} | {
        f"z{at}": np.uint8(at) for at in range(5)
    }
    feeds = {"ids": codes(2, 7, dtype="i4") % 30, "kind": codes(2, 7, dtype="i4") % 2}
    operands = "ids,kind,words,places,kinds,gain,shift,kind,s0,s1,s2,s3,s4,z0,z1,z2,z3,z4"
    operands = (
        operands
        if has_segments
        else operands.replace("ids,kind", "ids,").replace("kinds", "").replace("s2", "").replace("z2", "")
    )
    check(f"y, n = com.microsoft.QEmbedLayerNormalization<epsilon=0.001>({operands})", feeds, constants, "yn")


@pytest.mark.parametrize(
    ("data", "weights", "data_scales", "weight_scales"),
    [
        ((2, 5, 8), (8, 6), (), (6,)),
        ((2, 5, 8), (8, 6), (2, 5, 1), (6,)),
        ((2, 5, 8), (2, 8, 6), (), (2, 1, 6)),
        ((3, 2, 5, 8), (2, 8, 6), (1,), ()),
        ((8,), (8, 6), (), ()),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_products_to_float(data, weights, data_scales, weight_scales, is_constant):
    right = {"w": codes(*weights), "t": scales(*weight_scales), "u": codes(*weight_scales), "b": normal(6)}
    feeds, constants = {"a": codes(*data)}, {"s": scales(*data_scales), "z": np.uint8(9)}
    (constants if is_constant else feeds).update(right)
    bias = "" if len(data_scales) > 1 else ", b"  # against its own documentation, ONNX Runtime would scale it by row
    check(f"y = com.microsoft.MatMulIntegerToFloat(a, w, s, t, z, u{bias})", feeds, constants)


@pytest.mark.parametrize("total", ["Add(p, whole)", "Add(whole, p)"])
def test_an_integer_convolution_with_an_integer_bias(total):
    body = f"""q, s, z = DynamicQuantizeLinear(x)  p = ConvInteger(q, w, z, u)  both = Mul(s, t)
        steps = Div(b, both)  low = Floor(steps)  whole = Cast<to=6>(low)
        sum = {total}  floats = Cast<to=1>(sum)  y = Mul(floats, both)"""
    constants = {"w": codes(6, 8, 3), "u": np.uint8(30), "t": scales(), "b": normal(1, 6, 1)}
    check(body, {"x": normal(2, 8, 20)}, constants)


@pytest.mark.parametrize("dtype", ["i2", "u2"])
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize(("domain", "opset"), [("com.microsoft.", 12), ("", 21)])
def test_sixteen_bits(domain, opset, shape, dtype):
    x, constants = {"x": 400 * normal(2, 3, 37)}, {"s": scales(*shape), "z": codes(*shape, dtype=dtype) * 300}
    pair = f"q = {domain}QuantizeLinear<axis=1>(x, s, z) y = {domain}DequantizeLinear<axis=1>(q, s, z)"
    assert check(pair, x, constants, tolerance=0, opset=opset) == ["elementwise"]
    check(pair, x, constants, "qy", tolerance=0, opset=opset)
    check(pair[pair.index("y =") :], {"q": codes(2, 3, 37, dtype=dtype) * 500}, constants, tolerance=0, opset=opset)


def test_a_model_that_onnxruntime_quantized_to_sixteen_bits(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    feeds, constants = {"x": normal(1, 4, 9, 9)}, {"w": normal(8, 4, 3, 3), "b": normal(8), "m": normal(8, 5)}
    body = "c = Conv(x, w, b) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) y = MatMul(f, m)"

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    types = {"activation_type": quantization.QuantType.QUInt16, "weight_type": quantization.QuantType.QInt16}
    options = {"per_channel": True, "extra_options": {"UseQDQContribOps": True}, **types}
    quantization.quantize_static(build(body, feeds, constants, opset=17), tmp_path / "q.onnx", Reader(), **options)
    session = gw.compile(tmp_path / "q.onnx")
    assert "host" not in {step.tier for step in session.placement() if step.kernel != "shape arithmetic"}
    assert_close(session.run(feeds)["y"], *run_peer(onnx.load(tmp_path / "q.onnx"), feeds), 1e-4)
