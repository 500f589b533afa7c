"""The standard Attention, TensorScatter and both RotaryEmbedding operators."""

import numpy as np
import pytest

import graphweld as gw
from tests.kernels.attention.support import GENERATOR, check, normal, one_operator, run_natively
from tests.kernels.support import assert_close, build, kernels_of
from tests.peer import run_peer

KERNEL = "decoder attention"
TOKENS = pytest.mark.parametrize("tokens", [1, 4, 37])


def with_past(tokens, mask=None, past=120, dtype=np.float32, **attributes):
    operands = [normal(2, 4, tokens, 24), normal(2, 2, tokens, 24), normal(2, 2, tokens, 10)]
    pasts = [normal(2, 2, past, 24), normal(2, 2, past, 10)]
    operands, pasts = ([item.astype(dtype) for item in items] for items in (operands, pasts))
    return one_operator("Attention", [*operands, mask, *pasts], 3, **attributes)


@TOKENS
@pytest.mark.parametrize(
    "attributes", [{}, {"is_causal": 1, "past": 0}, {"is_causal": 1, "softcap": 2.0, "scale": 0.3}], ids=str
)
def test_a_past(tokens, attributes):
    check(*with_past(tokens, **attributes), KERNEL)


@TOKENS
def test_float16(tokens):
    mask = normal(tokens, 120 + tokens).astype(np.float16)
    check(*with_past(tokens, mask, dtype=np.float16, is_causal=1), KERNEL, tolerance=4e-3, threads=[2])


@TOKENS
@pytest.mark.parametrize("kind", ["bool", "float", "lowest", "short", "nothing"])
def test_masks(tokens, kind):
    keys = 120 + tokens
    kept = (GENERATOR.random((2, 1, tokens, keys)) < 0.7) & (np.arange(keys) < 90)
    mask = {
        "bool": kept,
        "float": np.where(kept, normal(4, tokens, keys), -np.inf).astype(np.float32),
        "lowest": np.where(kept, 0, np.finfo(np.float32).min).astype(np.float32),
        "short": kept[..., :50],
        "nothing": kept & np.array([True, False]).reshape(2, 1, 1, 1),
    }[kind]
    check(*with_past(tokens, mask), KERNEL, peer=kind != "short", threads=[2])


@TOKENS
@pytest.mark.parametrize("causal", [0, 1])
def test_a_buffer_with_lengths(tokens, causal):
    inputs = [normal(3, tokens, 64), *normal(2, 3, 200, 32), None, None, None, np.array([200, 40, 131])]
    model, feeds = one_operator("Attention", inputs, is_causal=causal, q_num_heads=4, kv_num_heads=2)
    check(model, feeds, KERNEL, threads=[2])
    for wrong in (-1, 201, 2**62):
        with pytest.raises(gw.GraphweldError, match="nonpad_kv_seqlen"):
            gw.compile(model).run(feeds | {"x6": np.array([5, wrong, 50])})


@pytest.mark.parametrize(("tokens", "keys"), [(3, 3), (50, 50), (50, 20), (5, 70)])
def test_causal_without_a_cache(tokens, keys):
    check(*one_operator("Attention", [normal(1, 2, tokens, 8), *normal(2, 1, 2, keys, 8)], is_causal=1), KERNEL)


@pytest.mark.parametrize(("outputs", "causal"), [(1, 0), (4, 1)], ids=["an encoder", "scores are read"])
def test_others_are_expanded(outputs, causal):
    pasts = [None, *normal(2, 1, 2, 3, 8)] if causal else []
    model, feeds = one_operator("Attention", [*normal(3, 1, 2, 5, 8), *pasts], outputs, is_causal=causal)
    session = gw.compile(model)
    assert KERNEL not in kernels_of(session)
    for got, right in zip(session.run(feeds).values(), run_peer(model, feeds), strict=True):
        assert_close(got, right)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
@pytest.mark.parametrize(("mode", "starts"), [("linear", None), ("linear", [0, 6]), ("circular", [7, 20])])
@pytest.mark.parametrize("axis", [1, -2])
def test_tensor_scatter(mode, starts, dtype, axis):
    cache, update = (np.moveaxis(normal(2, slots, 3, 5) * 9, 1, axis).astype(dtype).copy() for slots in (9, 3))
    inputs = [cache, update, starts and np.array(starts)]
    check(*one_operator("TensorScatter", inputs, mode=mode, axis=axis), "tensor scatter", threads=[2])


@pytest.mark.parametrize("start", [-1, 7, 2**63 - 1])
def test_scattering_outside_the_cache_is_an_error(start):
    model, feeds = one_operator("TensorScatter", [normal(1, 9, 4), normal(1, 3, 4), np.array([start])])
    with pytest.raises(gw.GraphweldError, match="write_indices lead outside"):
        gw.compile(model).run(feeds)


POSITIONS = np.array([[0, 8, 2], [5, 5, 1]])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("RotaryEmbedding", [normal(2, 4, 3, 40), *normal(2, 9, 20), POSITIONS], {}),
        ("RotaryEmbedding", [normal(2, 3, 24), *normal(2, 2, 3, 3)], {"num_heads": 2, "rotary_embedding_dim": 6}),
        (
            "com.microsoft::RotaryEmbedding",
            [np.float16(normal(2, 3, 80)), POSITIONS, *np.float16(normal(2, 9, 20))],
            {},
        ),
        ("com.microsoft::RotaryEmbedding", [normal(2, 3, 64), POSITIONS, *normal(2, 9, 16)], {}),
        ("com.microsoft::RotaryEmbedding", [normal(2, 2, 3, 8), np.array([6]), *normal(2, 9, 4)], {}),
    ],
)
def test_rotary_embedding(name, inputs, attributes, interleaved):
    tolerance = 2e-3 if inputs[0].dtype == np.float16 else 1e-6
    check(
        *one_operator(name, inputs, interleaved=interleaved, **attributes), "rotary", tolerance=tolerance, threads=[2]
    )


@pytest.mark.parametrize("start", [-1, 7])
def test_a_position_beyond_the_tables_is_an_error(start):
    model, feeds = one_operator(
        "com.microsoft::RotaryEmbedding", [normal(1, 3, 8), np.array([start]), *normal(2, 9, 4)]
    )
    with pytest.raises(gw.GraphweldError, match="beyond the rotary tables"):
        run_natively(model, feeds, "rotary")


@pytest.mark.parametrize(
    ("attention", "is_whole"),
    [
        ("y = Attention<is_causal=1>(r, r, x)", True),
        ("k = Concat<axis=2>(past, r)  y = Attention(r, k, k)", True),
        ("y = Attention(r, r, x)", False),
        ("t = Transpose<perm=[0,1,3,2]>(r)  s = MatMul(r, t)  w = Softmax(s)  y = MatMul(w, x)", False),
    ],
)
def test_an_encoders_rotary_embedding_is_left_to_the_rewrites(attention, is_whole):
    feeds = {"x": normal(2, 2, 3, 8), "past": normal(2, 2, 5, 8), "positions": POSITIONS}
    tables = dict(zip(("cosines", "sines"), normal(2, 9, 4), strict=True))
    model = build(f"r = RotaryEmbedding(x, cosines, sines, positions)  {attention}", feeds, tables, opset=23)
    for port in model.graph.input[:2]:
        port.type.tensor_type.shape.dim[1].dim_value, port.type.tensor_type.shape.dim[3].dim_value = 2, 8
    session = gw.compile(model)
    assert ("rotary" in kernels_of(session)) == is_whole
    assert_close(session.run(feeds)["y"], run_peer(model, feeds)[0])
