"""Weights that are stored in blocks or in 16 bits, against float64 arithmetic and ONNX Runtime."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.kernels import machine
from graphweld.operators.block_matrix import pack_codes
from graphweld.system.topology import Caches
from tests.kernels.support import assert_close, build, kernels_of
from tests.operators.oracle import normal
from tests.peer import run_peer


def model_of(body, feeds, constants, outputs=("y",)):
    model = build("", feeds, constants, outputs, opset=21)
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    parsed = onnx.parser.parse_model(f"{header} case () => () {{ {body} }}")
    model.graph.node.extend(parsed.graph.node)
    model.opset_import.append(parsed.opset_import[1])
    return model


def quantized(depth, columns, bits=4, block=32, zeros=None, blocks=None, dtype=np.float32, seed=0):
    """The constants of a MatMulNBits, and the matrix that they stand for."""
    random, count = np.random.default_rng(seed), -(-depth // block)
    codes = random.integers(0, 2**bits, (columns, count * block), np.uint8)
    scales = random.normal(0, 0.1, (columns, count)).astype(dtype)
    points = random.integers(0, 2**bits, scales.shape, np.uint8) if zeros else np.full(scales.shape, 2 ** (bits - 1))
    constants = {"b": pack_codes(codes, bits).reshape(columns, count, -1), "s": scales}
    if zeros == "float":
        constants["z"] = points = (points + 0.25).astype(dtype)
    elif zeros:
        constants["z"] = pack_codes(points, bits)
    owner = np.arange(depth) // block if blocks is None else blocks
    return constants, ((codes[:, :depth] - points[:, owner].astype(float)) * scales[:, owner]).T


def nbits(depth, columns, bits=4, block=32, level=0, inputs="x, b, s"):
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    return f"com.microsoft.MatMulNBits<{attributes}>({inputs})"


def run(model, feeds, kernels, **settings):
    session = gw.compile(model, threads=2, **settings)
    assert kernels_of(session) == kernels, session.placement()
    return [session.run(one)["y"] for one in feeds]


def packed_bytes(session):
    arrays = session._state().engine.store.packed.values()
    return sum({array.ctypes.data: array.nbytes for array in arrays}.values())


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "block", "zeros", "depth"),
    [(4, 32, None, 2080), (4, 128, "packed", 200), (4, 16, "float", 40), (2, 64, None, 128), (8, 512, "packed", 512)],
)
def test_matmul_nbits(bits, block, zeros, depth, level):
    constants, weights = quantized(depth, 43, bits, block, zeros)
    feeds = [{"x": normal(2, rows, depth)[:count]} for count, rows in ((1, 1), (2, 4), (2, 35))]
    model = model_of(
        "y = " + nbits(depth, 43, bits, block, level, "x, b, s" + ", z" * bool(zeros)), feeds[0], constants
    )
    results = run(model, feeds, [f"dense {'int8 groups' if level else 'f32'} x q{bits}"])
    for one, result in zip(feeds, results, strict=True):
        assert_close(result, (one["x"] @ weights).astype(np.float32), 2e-2 if level else 1e-5)
    assert_close(run(model, feeds[1:2], ["MatMulNBits"], disable=["native"])[0], np.float32(feeds[1]["x"] @ weights))
    if block <= 256:  # the most that ONNX Runtime takes
        assert_close(results[1], run_peer(model, feeds[1])[0], 2e-2 if level else 1e-5)


def test_the_caches_change_the_blocks_but_not_the_answers(monkeypatch):
    (constants, _), x, host = quantized(2080, 43), normal(90, 2080), machine.current_machine()
    constants |= {"w": normal(2080, 43), "k": np.int8(normal(2080, 43) * 30), "t": np.float32(0.05)}
    body = f"""a = {nbits(2080, 43, level=4)}  f = MatMul(x, w)  q = QuantizeLinear(x, t)  d = DequantizeLinear(q, t)
        e = DequantizeLinear(k, t)  i = MatMul(d, e)"""
    model, results = model_of(body, {"x": x}, constants, "afi"), []
    for caches in Caches(16 << 10, 16 << 10), Caches(128 << 10, 8 << 20):
        monkeypatch.setattr(machine, "_machine", lambda _, caches=caches: replace(host, caches=caches))
        results.append(gw.compile(model, threads=2, disable=["paired_products", "onednn"]).run({"x": x}))
    np.testing.assert_equal(dict(results[0]), dict(results[1]))


@pytest.mark.parametrize("level", [1, 2, 3])
def test_only_level_4_rounds_the_activations(level):
    (constants, weights), x = quantized(64, 16), normal(3, 64)
    (y,) = run(model_of("y = " + nbits(64, 16, level=level), {"x": x}, constants), [{"x": x}], ["dense f32 x q4"])
    assert_close(y, np.float32(x @ weights))


def test_rounded_activations_keep_an_outlier_within_its_group_and_row():
    (constants, weights), x = quantized(128, 16), normal(4, 128)
    constants["s"][:, 0], weights[:32] = 0, 0
    x[0, 3], x[1, 40], x[2] = 1e9, np.nan, 0
    model = model_of("y = " + nbits(128, 16, level=4), {"x": x}, constants)
    (y,) = run(model, [{"x": x}], ["dense int8 groups x q4"])
    assert np.isnan(y[1]).all() and not y[2].any()
    assert_close(y[[0, 3]], np.float32(x @ weights)[[0, 3]], 2e-2)


def test_a_weight_of_zero_hides_an_outlier_in_float32():
    (constants, weights), x = quantized(64, 16), normal(1, 64)
    constants["b"][:, 0, 0], weights[:2] = 0x88, 0
    x[0, :2] = 1e9, -9999
    (y,) = run(model_of("y = " + nbits(64, 16), {"x": x}, constants), [{"x": x}], ["dense f32 x q4"])
    assert_close(y, np.float32(x @ weights))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("is_even", "zeros"), [(True, "packed"), (False, "float")])
def test_terms_may_belong_to_any_block(is_even, zeros, level):
    random = np.random.default_rng(1)
    blocks = (random.permutation(96) // 32 if is_even else random.integers(0, 3, 96)).astype(np.int32)
    (constants, weights), x = quantized(96, 16, zeros=zeros, blocks=blocks), normal(13, 96)
    constants |= {"g": blocks, "c": normal(16)}
    model = model_of("y = " + nbits(96, 16, level=level, inputs="x, b, s, z, g, c"), {"x": x}, constants)
    (y,) = run(model, [{"x": x}], [f"dense {'int8 groups' if level else 'f32'} x q4"])
    assert_close(y, np.float32(x @ weights + constants["c"]), 2e-2 if level else 1e-5)
    if zeros == "float":  # with packed ones, even a g_idx that moves nothing changes ONNX Runtime 1.32's answer
        assert_close(y, run_peer(model, {"x": x})[0], 2e-2 if level else 1e-5)


def test_a_gated_mlp_with_its_residual_has_no_step_but_products():
    (gate, a), (up, b), (down, c) = quantized(64, 96), quantized(64, 96, seed=1), quantized(96, 64, seed=2)
    constants = {f"{name}{at}": array for at, part in enumerate((gate, up, down)) for name, array in part.items()}
    body = f"""g = {nbits(64, 96, inputs="x, b0, s0")}  u = {nbits(64, 96, inputs="x, b1, s1")}
        t = Sigmoid(g)  v = Mul(g, t)  h = Mul(v, u)  d = {nbits(96, 64, inputs="h, b2, s2")}  y = Add(x, d)"""
    x = normal(5, 64)
    (y,) = run(model_of(body, {"x": x}, constants), [{"x": x}], ["dense f32 x q4"] * 3)
    assert_close(y, np.float32(x + (x @ a / (1 + np.exp(-x @ a)) * (x @ b)) @ c))


def test_a_float16_model():
    (constants, weights), x = quantized(64, 16, zeros="float", dtype=np.float16), normal(3, 64).astype(np.float16)
    model = model_of("y = " + nbits(64, 16, inputs="x, b, s, z"), {"x": x}, constants)
    session = gw.compile(model)
    assert "dense f32 x q4" in kernels_of(session)
    assert_close(session.run({"x": x})["y"], np.float16(x @ weights), 1e-3)


@pytest.mark.parametrize(("kind", "name", "depth"), [(0, "fp4", 128), (1, "nf4", 96), (1, "nf4", 33)])
def test_bitsandbytes(kind, name, depth):
    random, x = np.random.default_rng(0), normal(14, depth)
    constants = {"b": random.integers(0, 256, -(-depth * 7 // 2), np.uint8), "s": normal(-(-depth * 7 // 64))}
    body = f"y = com.microsoft.MatMulBnb4<K={depth}, N=7, block_size=64, quant_type={kind}>(x, b, s)"
    model = model_of(body, {"x": x}, constants)
    (right,) = run_peer(model, {"x": x})
    assert_close(run(model, [{"x": x}], [f"dense f32 x {name}"])[0], right)
    assert_close(run(model, [{"x": x}], ["MatMulBnb4"], disable=["native"])[0], right)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (2, "packed"), (8, "packed")])
def test_gather_block_quantized(bits, zeros):
    constants, weights = quantized(96, 43, bits, zeros=zeros)
    constants["b"] = constants["b"].reshape(43, -1)
    i = np.array([[*range(-2, 44), -44, 2**40]])
    body = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(b, i, s{', z' * bool(zeros)})"
    model = model_of(body, {"i": i}, constants)
    right = np.float32(weights.T[i % 43] * ((i >= -43) & (i < 43))[..., None])
    np.testing.assert_array_equal(run(model, [{"i": i}], [f"gather q{bits}"])[0], right)
    np.testing.assert_array_equal(run(model, [{"i": i}], ["GatherBlockQuantized"], disable=["native"])[0], right)
    assert_close(run_peer(model, {"i": i})[0], right)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("gathered", "axis"), [(0, 1), (1, 1), (1, 0)])
def test_gather_block_quantized_on_any_axes(dtype, gathered, axis):
    codes, i = np.random.default_rng(0).integers(0, 16, (40, 40)).astype(dtype), np.array([[3, -1], [17, 39]], np.int32)
    constants = {"b": codes, "s": normal(40, 3) if axis else normal(3, 40)}
    body = (
        f"y = com.microsoft.GatherBlockQuantized<gather_axis={gathered}, quantize_axis={axis}, block_size=16>(b, i, s)"
    )
    model = model_of(body, {"i": i}, constants)
    (y,) = run(model, [{"i": i}], ["GatherBlockQuantized" if gathered else "gather q4"])
    assert_close(y, run_peer(model, {"i": i})[0])


def test_tied_embeddings_share_one_copy_in_a_session_and_in_its_file(tmp_path):
    (constants, weights), i = quantized(256, 512), np.array([5, 511])
    body = f"""t = Reshape(b, shape)  e = com.microsoft.GatherBlockQuantized<block_size=32>(t, i, s)
        y = {nbits(256, 512, level=4, inputs="e, b, s")}"""
    session = gw.compile(model_of(body, {"i": i}, constants | {"shape": np.array([512, 128])}))
    session.save(tmp_path / "tied.gweld")
    for each in (session, gw.compile(tmp_path / "tied.gweld")):
        assert kernels_of(each) == ["gather q4", "dense int8 groups x q4"]
        assert packed_bytes(each) < 1.1 * (constants["b"].nbytes + constants["s"].nbytes)
        assert_close(each.run({"i": i})["y"], np.float32(weights.T[i] @ weights), 2e-2)


def test_tied_float_embeddings_share_one_copy():
    w, i = normal(200, 500).astype(ml_dtypes.bfloat16).astype(np.float32), np.array([0, 499, -7])
    session = gw.compile(model_of("t = Transpose(w)  e = Gather(t, i)  y = MatMul(e, w)", {"i": i}, {"w": w}))
    assert kernels_of(session) == ["gather bf16", "dense f32 x bf16"]
    assert packed_bytes(session) < 0.55 * w.nbytes
    assert_close(session.run({"i": i})["y"], w.T[i] @ w)
    with pytest.raises(gw.GraphweldError, match="out of range"):
        session.run({"i": np.array([500])})


def dequantize_constants(dtype, shape, scale_shape, scale_type=np.float32):
    random = np.random.default_rng(0)
    codes, zeros = (random.integers(0, 256, each).astype(dtype) for each in (shape, scale_shape))
    return {"b": codes, "s": normal(*scale_shape).astype(scale_type), "z": zeros}


@pytest.mark.parametrize(("dtype", "name"), [(ml_dtypes.int4, "q4"), (ml_dtypes.uint4, "q4"), (np.int8, "q8")])
@pytest.mark.parametrize(
    ("body", "shape", "scale_shape"),
    [
        ("w = DequantizeLinear<axis=0, block_size=32>(b, s)  m = MatMul(x, w)  y = Relu(m)", (80, 16), (3, 16)),
        (
            "w = DequantizeLinear<axis=1, block_size=24>(b, s, z)  y = Gemm<transB=1, alpha=2.0>(x, w)",
            (16, 80),
            (16, 4),
        ),
        ("w = DequantizeLinear<axis=-1, block_size=32>(b, s)  t = Transpose(w)  y = MatMul(x, t)", (16, 80), (16, 3)),
    ],
)
def test_blocked_dequantize_linear_stays_packed(dtype, name, body, shape, scale_shape):
    feeds = {"x": normal(13, 80)}
    model = model_of(body, feeds, dequantize_constants(dtype, shape, scale_shape))
    assert_close(run(model, [feeds], [f"dense f32 x {name}"])[0], run_peer(model, feeds)[0])


@pytest.mark.parametrize("scale_type", [np.float32, np.float16])
def test_one_dequantize_linear_may_feed_a_gather_and_a_product(scale_type):
    body = "w = DequantizeLinear<block_size=32>(b, s, z)  e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t)"
    feeds = {"i": np.array([[1, 15]])}
    model = model_of(body, feeds, dequantize_constants(ml_dtypes.int4, (16, 64), (16, 2), scale_type))
    session = gw.compile(model)
    assert kernels_of(session)[:2] == ["gather q4", "dense f32 x q4"]
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0], 1e-5 if scale_type == np.float32 else 2e-3)


def test_blocks_that_lie_across_the_sums_are_right_and_say_why_they_are_unpacked():
    feeds, body = {"x": normal(3, 16)}, "w = DequantizeLinear<axis=1, block_size=16>(b, s)  y = MatMul(x, w)"
    model = model_of(body, feeds, dequantize_constants(ml_dtypes.int4, (16, 32), (16, 2)))
    session = gw.compile(model)
    assert any("not for blocks along the sums" in step.reason for step in session.placement())
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0])


@pytest.mark.parametrize(
    ("change", "call", "message"),
    [
        ({"s": np.ones((16, 1), np.float32)}, nbits(64, 16), r"scales has shape \[16, 1\]"),
        ({}, nbits(64, 17), r"B has shape \[16, 2, 16\]"),
        ({}, nbits(60, 16), "the weights take 60 terms"),
        ({"g": np.full(64, 2, np.int32)}, nbits(64, 16, inputs='x, b, s, "", g'), "not between 0 and 1"),
        ({}, nbits(64, 16, bits=3), "bits"),
        ({}, nbits(64, 16).replace("<", "<weight_prepacked=1, "), "weight_prepacked"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, call, message):
    feeds = {"x": normal(2, 64)}
    with pytest.raises(gw.GraphweldError, match=message):
        gw.compile(model_of(f"y = {call}", feeds, quantized(64, 16)[0] | change)).run(feeds)


def test_sibling_projections_become_one_product_unless_they_differ():
    parts = [quantized(64, columns, zeros="packed", seed=columns) for columns in (24, 8, 16)]
    constants = {f"{name}{at}": array for at, (part, _) in enumerate(parts) for name, array in part.items()}
    x = normal(2, 3, 64)
    for last_level, kernels in ((0, ["dense f32 x q4"]), (4, ["dense f32 x q4", "dense int8 groups x q4"])):
        body = "".join(
            f"p{at} = {nbits(64, columns, level=level, inputs=f'x, b{at}, s{at}, z{at}')} "
            for at, (columns, level) in enumerate(((24, 0), (8, 0), (16, last_level)))
        )
        model = model_of(body + "y = Concat<axis=2>(p2, p0, p1)", {"x": x}, constants)
        (y,) = run(model, [{"x": x}], [*kernels, "concat"])
        assert_close(y, np.float32(x @ np.hstack([parts[at][1] for at in (2, 0, 1)])), 2e-2 if last_level else 1e-5)


def test_a_float16_model_keeps_its_matrices_in_16_bits(tmp_path):
    shapes = {"w": (300, 256), "q": (256, 256), "k": (256, 256)}
    constants = {name: (normal(*shape) / 8).astype(np.float16) for name, shape in shapes.items()}
    constants["k"] = constants["k"][::-1].copy()
    body = """e = Gather(w, i)  a = MatMul(e, q)  b = MatMul(e, k)  c = Transpose(b)  s = MatMul(a, c)
        m = MatMul(s, e)  t = Transpose(w)  y = MatMul(m, t)"""
    feeds = {"i": np.array([0, 299, 17])}
    session = gw.compile(model_of(body, feeds, constants))
    assert all(step.tier == "generated" or step.kernel == "views" for step in session.placement())
    assert [name.split()[0] for name in kernels_of(session) if name.endswith(" f16")] == ["gather", "dense", "dense"]
    w, q, k = (array.astype(float) for array in constants.values())
    e = w[feeds["i"]]
    assert_close(session.run(feeds)["y"], np.float16(e @ q @ (e @ k).T @ e @ w.T), 1e-3)
    session.save(tmp_path / "half.gweld")
    # The model and the packed weights, at two bytes each.
    assert (tmp_path / "half.gweld").stat().st_size < 2.6 * sum(array.nbytes for array in constants.values())


def test_casts_to_and_from_float16_are_native_and_exact(isa):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        singles = np.concatenate(
            [wide, (wide[:-1] + wide[1:]) / 2, wide * np.float32(1.0003), np.float32([65520, 1e9])]
        )
        for x, to, right in ((halves, 1, wide), (singles, 10, singles.astype(np.float16))):
            (y,) = run(model_of(f"y = Cast<to={to}>(x)", {"x": x}, {}), [{"x": x}], ["elementwise"])
            np.testing.assert_array_equal(y, right, strict=True)


def test_rows_that_nobody_reads_are_not_multiplied():
    (constants, weights), x = quantized(64, 16), normal(2, 9, 64)
    body = f"m = {nbits(64, 16)}  y = Gather<axis=1>(m, last)"
    model = model_of(body, {"x": x}, constants | {"last": np.array(-1)})
    rewritten = gw.partition(model, "cpu", disable=["packed_dense", "static_shape"])
    (product,) = (node for node in rewritten.graph if node.op_type == "MatMulNBits")
    assert product.outputs[0].shape[1] == 1
    assert_close(gw.compile(model).run({"x": x})["y"], np.float32(x[:, -1] @ weights))


def test_quantized_activations_may_meet_blocks():
    body = """q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)
        w = DequantizeLinear<axis=0, block_size=16>(b, s)  y = MatMul(d, w)"""
    feeds = {"x": normal(3, 32)}
    model = model_of(body, feeds, dequantize_constants(np.int8, (32, 16), (2, 16)) | {"step": np.float32(0.02)})
    session = gw.compile(model)
    assert "dense f32 x q8" in kernels_of(session)
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0])


@pytest.mark.parametrize("level", [0, 4])
def test_a_lone_row_by_large_weights_and_no_rows_at_all(isa, level):
    constants, weights = quantized(320, 251)
    feeds = [{"x": normal(1, 320)}, {"x": normal(0, 320)}]
    model = model_of("y = " + nbits(320, 251, level=level), feeds[0], constants)
    for one, y in zip(feeds, run(model, feeds, [f"dense {'int8 groups' if level else 'f32'} x q4"]), strict=True):
        assert_close(y, np.float32(one["x"] @ weights), 2e-2 if level else 1e-5)
