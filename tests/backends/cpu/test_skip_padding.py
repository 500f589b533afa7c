import numpy as np
import onnx
import onnx_ir as ir
import pytest

import graphweld
from tests.backends.cpu.encoders import encoder, feeds, skipped
from tests.graph.support import assert_close, parse
from tests.peer import run_peer
from tests.small_models import normal

FIRST = "y = Gather<axis=1>(h2, first)"
RIGHT_PADDED = feeds("111000000000", "100000000000", "111111000000")
BATCHES = [
    RIGHT_PADDED,
    feeds("000000000111", "010100000100", "000000000000"),
    feeds("111111111111", "111111111111", "111111111111"),
]


def packed_rows(model, batch):
    (rows,) = (node.outputs[0] for node in model.graph if node.op_type == "NonZero")
    model.graph.outputs.append(rows)
    count = run_peer(model, batch)[-1].size
    model.graph.outputs.pop()
    return count


def check(model, rows, **settings):
    result, decisions = skipped(model, **settings)
    assert decisions["skip_padding"].taken, decisions["skip_padding"].reason
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    assert packed_rows(result, RIGHT_PADDED) == rows
    for batch in BATCHES:
        assert_close(run_peer(result, batch), run_peer(model, batch))


@pytest.mark.parametrize("unread", [False, True])
@pytest.mark.parametrize("masking", ["added", "lowest", "infinite", "subtracted", "causal"])
def test_a_classifier_runs_on_its_real_tokens(masking, unread):
    check(encoder(FIRST, masking), 16, unread=unread)


@pytest.mark.parametrize("axes", ["batch,tokens", "3,12"])
def test_flattened_layers_and_fixed_shapes(axes):
    check(encoder(FIRST, flat=True, axes=axes), 16)


@pytest.mark.parametrize(("batch", "tokens"), [("batch", "tokens"), (1, 12), (3, 12), (12, 12)])
def test_time_major_layers_with_the_batch_merged_into_the_heads(batch, tokens):
    model = parse(
        f"""(int64[{batch},{tokens}] ids, int64[{batch},{tokens}] mask) => (y) {{
            x = Gather(table, ids)  e = MatMul(x, w)  t = Transpose<perm=[1,0,2]>(e)  m = MatMul(t, w)
            split = Reshape(m, heads)  q = Transpose<perm=[1,0,2]>(split)  k = Transpose<perm=[1,2,0]>(split)
            flags = Cast<to=9>(mask)  wide = Unsqueeze(flags, middle)  twice = Tile(wide, repeats)
            size = Shape<start=1>(mask)  target = Concat<axis=0>(lead, size)  each = Reshape(twice, target)
            scores = MatMul(q, k)  masked = Where(each, scores, low)  p = Softmax(masked)  c = MatMul(p, q)
            ct = Transpose<perm=[1,0,2]>(c)  flat = Reshape(ct, rows)  o = Gemm(flat, w)
            shape = Shape(t)  back = Reshape(o, shape)  s = Add(back, t)  y = Gather(s, first) }}""",
        **{"table": normal(20, 8), "w": normal(8, 8) / 3, "heads": [0, -1, 4], "middle": [1], "repeats": [1, 2, 1]},
        **{"lead": [-1, 1], "low": np.float32(-1e9), "rows": [-1, 8], "first": 0},
    )
    result, decisions = skipped(model, unread=False)
    assert decisions["skip_padding"].taken, decisions["skip_padding"].reason
    for given in BATCHES:
        given = {name: np.resize(array, (3 if batch == "batch" else batch, 12)) for name, array in given.items()}
        assert_close(run_peer(result, given), run_peer(model, given))


def test_weights_of_one_sequence_may_not_meet_the_values_of_another():
    head = """kt = Transpose<perm=[0,2,1]>(h2)  s = MatMul(h2, kt)  row = Unsqueeze(real, along)  b = Cast<to=9>(row)
        m = Where(b, s, low)  p = Softmax(m)  pu = Unsqueeze(p, along)  c = MatMul(pu, h2)
        y = Gather<axis=2>(c, first)"""
    _, decisions = skipped(encoder(head), unread=False)
    assert "(MatMul) mixes padded positions" in decisions["skip_padding"].reason


@pytest.mark.parametrize(
    "head",
    [
        "g = Mul(h2, column)  y = ReduceSum(g, along)",
        "size = Shape(h2)  e = Expand(column, size)  g = Mul(e, h2)  y = ReduceSum(g, along)",
        "b = Cast<to=9>(column)  g = Where(b, h2, low)  y = ReduceMax(g, along)",
        "b = Equal(column, zero)  g = Where(b, low, h2)  y = ReduceMax(g, along)",
        "row = Unsqueeze(real, along)  y = MatMul(row, h2)",
        "y = Gather<axis=1>(h2, last)",
        "y = Slice(h2, along, three, along)",
    ],
)
def test_masked_pooling_and_fixed_rows(head):
    check(encoder(head, three=[3]), 16)


def test_tokens_that_a_mask_lets_through_are_kept():
    check(encoder("gaps = Sub(one, column)  g = Mul(h2, gaps)  y = ReduceSum(g, along)"), 36)


def attention(low, first="h = Identity(x)", **constants):
    weights = {name: normal(3, 16, 16)[index] for index, name in enumerate(["wq", "wk", "wv"])}
    return parse(
        f"""(float[b,n,16] x, float[b,n] mask) => (y) {{ {first}
            q = MatMul(h, wq)  k = MatMul(h, wk)  v = MatMul(h, wv)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)
            gaps = Sub(one, mask)  bias = Mul(gaps, low)  wide = Unsqueeze(bias, along)  a = Add(s, wide)
            p = Softmax(a)  o = MatMul(p, v)  y = Gather<axis=1>(o, first) }}""",
        **weights | constants | {"one": np.float32(1), "low": np.float32(low), "along": [1], "first": 0},
    )


def rows_kept(model, size, real=(3, 3)):
    result, decisions = skipped(model, unread=False)
    assert decisions["skip_padding"].taken, decisions["skip_padding"].reason
    batch = {"x": normal(2, 24, 16) * np.float32(size), "mask": np.float32([np.arange(24) < count for count in real])}
    np.testing.assert_allclose(run_peer(result, batch)[0], run_peer(model, batch)[0], rtol=1e-3, atol=1e-3 * size)
    return packed_rows(result, batch)


@pytest.mark.parametrize(
    ("low", "size", "rows"),
    [(-1e4, 0.3, 8), (-1e4, 30, 48), (-1e9, 30, 8), (-1e9, 1e4, 48), (-3e38, 1e4, 8), (-3e38, 1e18, 48)],
)
def test_a_float_input_is_measured_on_each_run(low, size, rows):
    assert rows_kept(attention(low), size) == rows


@pytest.mark.parametrize(("gain", "rows"), [(0.3, 8), (30, 48)])
def test_a_norm_bounds_the_scores_by_its_weights(gain, rows):
    model = attention(-1e4, "h = LayerNormalization(x, gain)", gain=np.full(16, gain, np.float32))
    assert rows_kept(model, 100) == rows


def test_a_sequence_that_is_all_padding_is_kept():
    assert rows_kept(attention(-1e4), 0.3, real=(0, 3)) == 32


@pytest.mark.parametrize(("low", "rows"), [(-1e9, 48), (np.finfo(np.float32).min, 8)])
def test_scores_without_a_bound_need_the_lowest_float(low, rows):
    assert rows_kept(attention(low, "m = MatMul(x, wq)  h = Exp(m)"), 0.1) == rows


@pytest.mark.parametrize(
    ("head", "masking", "reason"),
    [
        ("y = Relu(h2)", "added", "the output y holds padded positions; the option skip_padding zeroes them"),
        ("y = ReduceMean(h2, along)", "added", "(ReduceMean) mixes padded positions"),
        ("g = Add(h2, column)  y = ReduceSum(g, along)", "added", "(ReduceSum) mixes padded positions"),
        ("t = Gather(h2, first)  g = Mul(t, column)  y = ReduceSum(g, along)", "added", "(Gather) mixes padded"),
        (FIRST, "weak", "scores may outweigh a bias of -1;"),
        (FIRST, "multiplied", "(Softmax) has no mask that is known to hide padded keys"),
    ],
)
def test_it_declines_what_it_cannot_prove(head, masking, reason):
    result, decisions = skipped(encoder(head, masking), unread=False)
    assert reason in decisions["skip_padding"].reason
    assert "NonZero" not in {node.op_type for node in result.graph}


def test_the_option_puts_zeros_at_padded_positions():
    model = encoder(FIRST, outputs="y, h2")
    result, _ = skipped(model, skip_padding=True)
    pooled, hidden = run_peer(model, RIGHT_PADDED)
    assert_close(run_peer(result, RIGHT_PADDED), [pooled, hidden * RIGHT_PADDED["mask"][..., None].astype(np.float32)])


def test_the_option_does_not_allow_a_wrong_mean():
    _, decisions = skipped(encoder("y = ReduceMean(h2, along)"), skip_padding=True)
    assert not decisions["skip_padding"].taken


def test_the_cpu_backend_packs_and_still_fuses():
    model = encoder(FIRST, "lowest")
    session = graphweld.compile(model, threads=1)
    assert any("skip_padding/NonZero" in step.nodes for step in session.placement())
    assert sum(step.property == "attention" for step in session.placement()) == 2
    for batch in [*BATCHES, feeds("1")]:
        assert_close(session.run(batch).values(), run_peer(model, batch), 1e-4)
    assert session.run({name: array[:0] for name, array in RIGHT_PADDED.items()})["y"].shape == (0, 8)
