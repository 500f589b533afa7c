import numpy as np
import pytest

import graphweld as gw
from tests.kernels.attention.support import check, normal, one_operator, run_natively
from tests.kernels.emulation import pretend
from tests.kernels.support import assert_close
from tests.peer import run_peer

KERNEL = "group-query attention"
# The new tokens, the slots of the past, and each sequence's length.
STEPS = {
    "first token": (1, 0, [1]),
    "token": (1, 150, [151]),
    "uneven batch": (1, 140, [141, 3, 77]),
    "guesses": (5, 130, [135]),
    "long buffer": (1, 200, [70, 90]),
    "short prompt": (3, 0, [3, 2]),
    "prompt": (110, 0, [110, 37]),
    "prompt in a buffer": (30, 50, [30]),
    "second prompt": (45, 100, [145]),
}


def grouped(step, *more, heads=(6, 2), size=16, packed=False, dtype=np.float32, added=None, **attributes):
    new, room, lengths = STEPS[step] if isinstance(step, str) else step
    batch = len(lengths)
    projections = [
        normal(batch, new, heads[0] * size),
        *normal(2, batch, new if added is None else added, heads[1] * size),
    ]
    if packed:
        projections = [np.concatenate(projections, 2), None, None]
    inputs = [
        *projections,
        *normal(2, batch, heads[1], room, size),
        np.int32(lengths) - 1,
        np.int32(max(lengths)),
        *more,
    ]
    inputs = [item.astype(dtype) if item is not None and item.dtype.kind == "f" else item for item in inputs]
    free = {(0, 1), (1, 1), (2, 1), (3, 2), (4, 2)}
    name = "com.microsoft::GroupQueryAttention"
    return one_operator(name, inputs, 3, free=free, num_heads=heads[0], kv_num_heads=heads[1], **attributes)


def angles(pairs, rows=300):
    turns = normal(rows, pairs) * 3
    return np.cos(turns), np.sin(turns)


@pytest.mark.parametrize("step", STEPS)
def test_steps(step):
    check(*grouped(step, *angles(8), packed=True, do_rotary=1), KERNEL)


@pytest.mark.parametrize("step", ["uneven batch", "guesses", "prompt", "second prompt"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"local_window_size": 9},
        {"local_window_size": 100},
        {"softcap": 1.5, "scale": 0.4},
        {"smooth_softmax": 1},
        {"causal": 0},
    ],
    ids=str,
)
def test_attributes(step, attributes):
    check(*grouped(step, **attributes), KERNEL, threads=[2])


@pytest.mark.parametrize("step", ["guesses", "second prompt"])
@pytest.mark.parametrize(("heads", "size"), [((1, 1), 8), ((4, 1), 40), ((2, 2), 72), ((7, 1), 128), ((3, 3), 13)])
def test_sizes(step, heads, size):
    check(*grouped(step, heads=heads, size=size), KERNEL, peer=size % 8 == 0, threads=[2])


@pytest.mark.parametrize("step", ["uneven batch", "prompt"])
@pytest.mark.parametrize(("interleaved", "pairs"), [(0, 8), (1, 8), (1, 16), (0, 3), (1, 11)])
def test_rotary_forms_with_positions(step, interleaved, pairs):
    new, _, lengths = STEPS[step]
    positions = np.arange(len(lengths) * new).reshape(-1, new) + 7
    case = grouped(step, *angles(pairs), positions, size=32, do_rotary=1, rotary_interleaved=interleaved)
    check(*case, KERNEL, peer=pairs % 8 == 0, threads=[2])


@pytest.mark.parametrize("step", ["uneven batch", "guesses", "prompt"])
def test_bias_and_sinks(step):
    new, _, lengths = STEPS[step]
    check(*grouped(step, None, None, None, normal(1, 6, new, max(lengths)), normal(6) * 3), KERNEL, threads=[2])


@pytest.mark.parametrize("step", ["token", "prompt"])
def test_norms_of_queries_and_keys(step):
    """ONNX Runtime has none on the CPU, so it gets operands that NumPy has normalized."""
    gains, tables = normal(2, 16), angles(8)
    model, feeds = grouped(step, *tables, *[None] * 5, *gains, do_rotary=1, qk_norm_epsilon=0.1, k_norm_epsilon=0.5)
    check(model, feeds, KERNEL, peer=False, threads=[2])
    plain, names = grouped(step, *tables, do_rotary=1)
    normalized = {name: feeds[name] for name in names}
    for name, gain, epsilon in (("x0", gains[0], 0.1), ("x1", gains[1], 0.5)):
        heads = feeds[name].reshape(-1, 16)
        normalized[name] = (heads / np.sqrt((heads**2).mean(1, keepdims=True) + epsilon) * gain).reshape(
            feeds[name].shape
        )
    for got, right in zip(run_natively(model, feeds, KERNEL), run_peer(plain, normalized), strict=True):
        assert_close(got, right)


@pytest.mark.parametrize("step", [(1, 90, [90, 40]), (20, 20, [20, 7])])
def test_a_layer_that_shares_a_cache(step):
    check(*grouped(step, *angles(8), added=0, do_rotary=1), KERNEL, threads=[2])


@pytest.mark.parametrize("step", ["uneven batch", "guesses", "prompt", "second prompt"])
def test_float16(step):
    case = grouped(step, *angles(8), None, None, normal(6), size=48, dtype=np.float16, do_rotary=1)
    check(*case, KERNEL, tolerance=3e-3, threads=[2])


@pytest.mark.parametrize("cpu", ["sse", "znver4"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_other_vector_widths(cpu, dtype, monkeypatch):
    if cpu == "sse":
        monkeypatch.setenv("GRAPHWELD_ISA", cpu)
    else:
        pretend(monkeypatch, cpu)
    for step in ("guesses", "second prompt"):
        new, _, (length,) = STEPS[step]
        more = *angles(11), None, normal(1, 6, new, length), normal(6)
        case = grouped(step, *more, size=75, dtype=dtype, do_rotary=1, rotary_interleaved=int(dtype == np.float32))
        check(*case, KERNEL, peer=False, tolerance=1e-5 if dtype == np.float32 else 3e-3, threads=[2])


@pytest.mark.parametrize("step", ["token", "second prompt"])
def test_a_nan_in_a_live_key_comes_through(step):
    model, feeds = grouped(step)
    feeds["x3"][0, 1, 70, 3] = np.nan
    output = run_natively(model, feeds, KERNEL)[0]
    assert np.isnan(output[..., 48:]).all()
    assert np.isfinite(output[..., :48]).all()


def test_slots_beyond_a_sequence_are_not_read():
    model, feeds = grouped("long buffer")
    right = run_natively(model, feeds, KERNEL)[0]
    feeds["x3"][:, :, 90:] = feeds["x4"][:, :, 90:] = np.nan
    np.testing.assert_array_equal(run_natively(model, feeds, KERNEL)[0], right)


@pytest.mark.parametrize("step", ["token", "guesses", "prompt", "second prompt"])
@pytest.mark.parametrize("count", [-1, -(2**31), 151, 2**31 - 1])
def test_a_wrong_length_is_an_error(step, count):
    model, feeds = grouped(step)
    feeds["x5"][-1] = count
    with pytest.raises(gw.GraphweldError, match="seqlens_k does not fit"):
        gw.compile(model).run(feeds)


@pytest.mark.parametrize(
    "case",
    [
        lambda: grouped((1, 10, [20])),
        lambda: grouped("token", *angles(8, 150), do_rotary=1),
        lambda: grouped("prompt", *angles(8, 100), do_rotary=1),
        lambda: grouped("token", *angles(8), np.array([[-1]]), do_rotary=1),
        lambda: grouped((40, 40, [40]), *angles(8, 30), added=0, do_rotary=1),
    ],
)
def test_a_short_past_or_table_is_an_error(case):
    model, feeds = case()
    with pytest.raises(gw.GraphweldError, match=r"does not fit the cache.* beyond the rotary tables"):
        gw.compile(model).run(feeds)
