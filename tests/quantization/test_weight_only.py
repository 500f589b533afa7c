from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import graphweld as gw
from graphweld.cli import main
from graphweld.quantization.record import read_record
from graphweld.quantization.weight_only.blocks import round_to_blocks
from tests.peer import as_proto, run_peer
from tests.small_decoder import decoder, first_feeds

RANDOM = np.random.default_rng(0)
WEIGHTS, DATA = RANDOM.standard_normal((70, 24), np.float32), RANDOM.standard_normal((5, 70), np.float32)


def parse(text, opset=17, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def relative_error(got, wanted):
    return np.linalg.norm(np.float64(got) - wanted) / np.linalg.norm(np.float64(wanted))


def check(model, feeds, bound, **options):
    """Both engines run the quantized model, alike, and close to the original."""
    small = gw.quantize(model, **options)
    onnx.checker.check_model(as_proto(small))
    theirs, ours = run_peer(small, feeds)[0], next(iter(gw.compile(small).run(feeds).values()))
    assert 0 < relative_error(theirs, run_peer(model, feeds)[0]) < bound
    assert relative_error(ours, theirs) < (bound if options.get("accuracy_level", 4) else 2e-3)
    return small


def operators(model):
    return [node.op_type for node in model.graph.all_nodes()]


def restored(matrix, bits=4, importance=None):
    with ThreadPoolExecutor(1) as pool:
        codes, scales, error = round_to_blocks(matrix, bits, 32, importance, pool)
    levels = codes if bits == 8 else np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, -1)
    return ((levels - 2.0 ** (bits - 1)) * scales[..., None]).reshape(matrix.shape), scales, error


@pytest.mark.parametrize("bits", [4, 8])
def test_scales_fit_float16_and_beat_rounding_to_the_largest(bits):
    matrix = RANDOM.standard_normal((2100, 32), np.float32) * 0.05
    matrix[3] = 0
    got, scales, error = restored(matrix, bits)
    top = 2 ** (bits - 1)
    plain = np.take_along_axis(matrix, abs(matrix).argmax(1)[:, None], 1) / -top + 1e-30
    assert error < 0.98 * relative_error(np.clip(np.rint(matrix / plain), -top, top - 1) * plain, matrix)
    assert error == pytest.approx(relative_error(got, matrix), 1e-4)
    assert (scales == scales.astype(np.float16)).all()


def test_channels_with_a_large_gain_are_rounded_with_more_care():
    text = "(float[5,70] x) => (float[5,24] y) { n = Mul(x, GAIN)  y = MatMul(n, w) }"
    gain, errors = np.where(np.arange(70) % 16, 1, 30).astype(np.float32), []
    for shape in (70,), (1, 70):  # only a vector is taken for a gain
        model = parse(text, GAIN=gain.reshape(shape), w=WEIGHTS)
        small = gw.quantize(model, weight_bits=4, accuracy_level=0)
        errors.append(relative_error(run_peer(small, {"x": DATA})[0], run_peer(model, {"x": DATA})[0]))
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e7, 1e30])
def test_weights_beyond_float16_lose_no_more(size):
    matrix = RANDOM.standard_normal((50, 64), np.float32) * np.float32(size)
    assert relative_error(restored(matrix)[0], matrix) < 0.09


@pytest.mark.parametrize(("bits", "bound"), [(4, 0.12), (8, 0.015)])
@pytest.mark.parametrize(("block_size", "level", "dtype"), [(32, 4, "float"), (16, 0, "float"), (128, 0, "float16")])
def test_products_of_every_form(bits, bound, block_size, level, dtype):
    kind = np.dtype("float32" if dtype == "float" else dtype)
    model = parse(
        f"""({dtype}[5,70] x) => ({dtype}[5,24] y) {{ a = MatMul(x, w)  t = Transpose(x)
        b = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(t, v, c)  y = Add(a, b) }}""",
        w=WEIGHTS.astype(kind),
        v=WEIGHTS[::-1].T.astype(kind),
        c=DATA[0, :24].astype(kind),
    )
    options = {"weight_bits": bits, "block_size": block_size, "accuracy_level": level}
    assert operators(check(model, {"x": DATA.astype(kind)}, bound, **options)).count("MatMulNBits") == 2


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("written_twice", [False, True])
def test_a_tied_embedding_is_stored_once(bits, written_twice):
    model = decoder()
    if written_twice:
        model.graph.node.remove(next(node for node in model.graph.node if node.op_type == "Transpose"))
        head = onnx.numpy_helper.to_array(model.graph.initializer[0])
        model.graph.initializer.append(onnx.numpy_helper.from_array(head.T, "words"))
    small = check(model, first_feeds([1, 5, 9]), {4: 0.7, 8: 0.1}[bits], weight_bits=bits, accuracy_level=0)
    assert {"GatherBlockQuantized", "GroupQueryAttention"} <= set(operators(small))
    large = [value for value in small.graph.initializers.values() if 260 in value.const_value.shape.numpy()]
    assert [value.const_value.shape.numpy() for value in large] == [(260, 2, 4 * bits), (260, 2)]


def test_branches_share_their_weights_and_weights_leave_the_inputs():
    model = parse(
        """(float[5,70] x, bool flag, float[70,24] w) => (float[5,24] y) { y = If(flag) <
        then_branch = a () => (float[5,24] p) { p = MatMul(x, w) },
        else_branch = b () => (float[5,24] q) { n = Neg(x)  q = MatMul(n, w) }> }""",
        opset=11,
        w=WEIGHTS,
    )
    small = check(model, {"x": DATA, "flag": np.array(False)}, 0.12, weight_bits=4)
    assert (operators(small).count("MatMulNBits"), len(small.graph.initializers), len(small.graph.inputs)) == (2, 2, 2)


def test_what_is_left_and_why():
    table = RANDOM.standard_normal((1024, 64), np.float32)
    model = parse(
        """(int64[n] input_ids, int64[n] position_ids, float[5,70] x) => (float[n,64] e, float[n,64] p, float[n,63] o,
        float[5,24] a, float[5,24] b, float[5,2] best) { [words] e = Gather(t1, input_ids)
        [places] p = Gather(t2, position_ids)  [odd] o = Gather(t3, input_ids)  [mine] a = MatMul(x, w)
        [bad] b = MatMul(x, infinite)  [router] r = MatMul(x, w)  best, which = TopK(r, two) }""",
        t1=table,
        t2=-table,
        t3=table[:, 1:],
        w=WEIGHTS,
        infinite=WEIGHTS * np.inf,
        two=[2],
    )
    feeds = {"input_ids": np.array([3, -1]), "position_ids": np.arange(2), "x": DATA}
    record = read_record(check(model, feeds, 0.12, weight_bits=4, exclude=["mine"]))
    assert {layer.node: layer.reason for layer in record.layers} == {
        "words": "",
        "places": "not a table of tokens",
        "odd": "its rows of 63 are not whole blocks",
        "mine": "excluded",
        "bad": "it holds NaN or infinity",
        "router": "it chooses experts",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 3}, "weight_bits must be one of 4, 8"),
        ({"weight_bits": 4, "block_size": 24}, "block_size must be"),
        ({"weight_bits": 4, "feeds": []}, "takes no samples"),
        ({"weight_bits": 4, "mode": "full"}, "takes no samples"),
        ({"block_size": 64}, "serve weight_bits"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.quantize(decoder(), **options)


def test_the_command(tmp_path, capsys):
    onnx.save(decoder(), tmp_path / "m.onnx")
    assert main(["quantize", f"{tmp_path}/m.onnx", "--weight-bits", "4", "-o", f"{tmp_path}/q.onnx"]) == 0
    assert "5 of 5 layers have int4 weights in blocks of 32" in capsys.readouterr().out
    assert operators(gw.load(tmp_path / "q.onnx")).count("MatMulNBits") == 4


def test_an_old_softmax_on_the_last_axis_stays_one_node():
    weights = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    model = parse("(float[b,n,64] x) => (float[b,n,64] y) { s = MatMul(x, w)  y = Softmax<axis=2>(s) }", 11, w=weights)
    assert operators(gw.quantize(model, weight_bits=8)) == ["MatMulNBits", "Softmax"]
