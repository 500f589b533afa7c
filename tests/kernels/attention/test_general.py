import itertools

import numpy as np
import pytest

import graphweld as gw
from tests.kernels.support import build, check, kernels_of
from tests.operators.oracle import normal

LOWEST = np.finfo(np.float32).min
CONSTANTS = {"scale": np.float32(0.3), "lowest": LOWEST, "zero": np.float32(0)}
SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  s = Mul(p, scale)"


def heads(batch, count, queries, keys, depth, width):
    shapes = {"q": (queries, depth), "k": (keys, depth), "v": (keys, width)}
    return {name: normal(batch, count, *shape, seed=ord(name)) for name, shape in shapes.items()}


def masks(queries, keys):
    """Causal, padded on the right, padded on the left, and with rows that see nothing."""
    rows, columns = np.indices((queries, keys))
    return [keep[None, None] for keep in (columns <= rows, columns[:1] < 20, columns[:1] > 20, columns < rows % 7 * 5)]


def test_any_lengths_and_widths(isa):
    feeds = [
        heads(1, 1, 1, 1, 1, 1),
        heads(2, 3, 5, 77, 19, 70),
        heads(1, 2, 130, 33, 64, 32),
        heads(3, 1, 1, 300, 8, 8),
    ]
    session = check(f"{SCORES}  w = Softmax(s)  y = MatMul(w, v)", feeds, CONSTANTS, kernel="attention")
    assert kernels_of(session) == ["attention"]


def test_additive_masks(isa):
    feeds = [heads(2, 2, 50, 90, 8, 8) | {"m": np.where(keep, np.float32(0), LOWEST)} for keep in masks(50, 90)]
    check(f"{SCORES}  a = Add(s, m)  w = Softmax(a)  y = MatMul(w, v)", feeds, CONSTANTS, kernel="attention")


def test_boolean_masks():
    feeds = [heads(2, 2, 50, 90, 8, 8) | {"m": keep} for keep in masks(50, 90)]
    check(f"{SCORES}  a = Where(m, s, lowest)  w = Softmax(a)  y = MatMul(w, v)", feeds, CONSTANTS, kernel="attention")


def test_rows_of_minus_infinity_with_a_guard():
    feeds = [heads(1, 2, 50, 90, 8, 8) | {"m": np.where(keep, 0, -np.inf).astype(np.float32)} for keep in masks(50, 90)]
    body = f"{SCORES}  a = Add(s, m)  w = Softmax(a)  n = IsNaN(w)  g = Where(n, zero, w)  y = MatMul(g, v)"
    check(body, feeds, CONSTANTS, kernel="attention")


@pytest.mark.parametrize(("disable", "reads_masked_values"), [((), False), (["skip_masked"], True)])
def test_masked_keys_at_the_end_are_not_read(disable, reads_masked_values):
    feeds = heads(1, 1, 4, 128, 8, 8) | {"m": np.where(np.arange(128) < 30, np.float32(0), LOWEST)}
    feeds["v"][:, :, 100] = np.nan
    model = build(f"{SCORES}  a = Add(s, m)  w = Softmax(a)  y = MatMul(w, v)", feeds, CONSTANTS)
    assert np.isnan(gw.compile(model, disable=disable).run(feeds)["y"]).any() == reads_masked_values


def _weighted(scores, visible, values):
    """Attention in which a key that is not visible has no weight."""
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.where(visible, powers / powers.sum(-1, keepdims=True), 0) @ values


@pytest.mark.parametrize("mask_type", [bool, np.float32])
@pytest.mark.parametrize("disable", [(), ["attention"], ["native"]])
def test_the_operator_clears_masked_rows_and_no_others(mask_type, disable):
    visible = np.tri(20, 40, -1, bool)[None, None]  # the first query sees nothing
    bias = np.where(visible, 0, -np.inf).astype(np.float32)
    clean = heads(1, 2, 20, 40, 8, 8) | {"m": visible if mask_type is bool else bias}
    model = build("y = Attention<scale=0.5>(q, k, v, m)", clean, opset=23)
    for port in model.graph.input[:3]:
        port.type.tensor_type.shape.dim[1].dim_value = 2
    session = gw.compile(model, disable=disable)
    assert disable or "attention" in kernels_of(session)
    places = [("q", 0), ("q", 5), ("k", 0), ("v", 0), *([] if mask_type is bool else [("m", 5)])]
    for (name, row), poison in itertools.product(places, [np.nan, np.inf, -np.inf]):
        feeds = clean | {name: clean[name].copy()}
        feeds[name][0, 0, row, 0] = poison
        with np.errstate(all="ignore"):
            added = bias if mask_type is bool else feeds["m"]
            right = _weighted(feeds["q"] @ feeds["k"].swapaxes(2, 3) * 0.5 + added, added != -np.inf, feeds["v"])
        np.testing.assert_allclose(session.run(feeds)["y"], right, atol=1e-5, err_msg=f"{poison} in {name}")


@pytest.mark.parametrize("guard", ["Where(m, w, zero)", "Where(n, zero, w)"])
def test_a_mask_after_the_softmax(guard):
    feeds = [heads(1, 2, 50, 90, 8, 8) | {"m": keep, "n": ~keep} for keep in masks(50, 90)]
    body = f"{SCORES}  a = Where(m, s, lowest)  w = Softmax(a)  g = {guard}  y = MatMul(g, v)"
    assert kernels_of(check(body, feeds, CONSTANTS, kernel="attention")) == ["attention"]


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("key", [-np.inf, -1e35])
def test_a_live_key_that_scores_below_the_mask_loses_to_it(key, queries):
    feeds = heads(1, 1, queries, 64, 8, 8) | {"m": np.arange(64) < 1}
    feeds["q"], feeds["k"][0, 0, 0, 0] = np.abs(feeds["q"]) + 1, key
    body = f"{SCORES}  a = Where(m, s, low)  w = Softmax(a)  y = MatMul(w, v)"
    check(body, feeds, CONSTANTS | {"low": np.float32(-2e30)}, kernel="attention")


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("first", "rest"), [(0, -2e30), (-3.4e38, LOWEST)])
def test_a_score_that_outweighs_its_mask_wins(first, rest, queries):
    feeds = heads(1, 1, queries, 64, 8, 8) | {"m": np.where(np.arange(64) < 1, first, rest).astype(np.float32)}
    feeds["q"], feeds["k"][0, 0, 50, 0] = np.abs(feeds["q"]) + 1, 1e37
    check(f"{SCORES}  a = Add(s, m)  w = Softmax(a)  y = MatMul(w, v)", feeds, CONSTANTS, kernel="attention")


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("scores", [SCORES, "p = MatMul(q, kt)  s = Mul(p, scale)"], ids=["rows", "columns"])
def test_a_few_queries_read_long_keys_in_place(isa, scores, threads):
    feeds = []
    for sizes in (1, 1, 1, 700, 64, 64), (1, 3, 5, 411, 40, 19), (2, 5, 12, 3, 50, 70), (1, 1, 2, 130, 9, 8):
        one = heads(*sizes) | {"m": np.where(normal(sizes[0], 1, *sizes[2:4]) < 1, np.float32(0), LOWEST)}
        if "kt" in scores:
            one["kt"] = one.pop("k").swapaxes(2, 3).copy()
        feeds.append(one)
    check(
        f"{scores}  a = Add(s, m)  w = Softmax(a)  y = MatMul(w, v)",
        feeds,
        CONSTANTS,
        kernel="attention",
        threads=threads,
    )


@pytest.mark.parametrize("keys", [50, 500])
@pytest.mark.parametrize(
    ("key_heads", "value_heads"), [((3, 1), (3, 1)), ((1, 1), (1, 1)), ((3, 1), (3, 4)), ((1, 4), (1, 4))]
)
def test_heads_that_share_keys(keys, key_heads, value_heads):
    feeds = {
        "q": normal(1, 3, 4, 2, 32),
        "k": normal(1, *key_heads, keys, 32),
        "v": normal(1, *value_heads, keys, 24, seed=1),
    }
    # Each head sees other keys, and one sees none.
    feeds["m"] = np.where(np.arange(keys) < 4 * np.arange(12).reshape(3, 4, 1, 1), 0, -np.inf).astype(np.float32)
    body = """t = Transpose<perm=[0,1,2,4,3]>(k)  p = MatMul(q, t)  s = Mul(p, scale)  a = Add(s, m)  w = Softmax(a)
        n = IsNaN(w)  g = Where(n, zero, w)  y = MatMul(g, v)"""
    assert kernels_of(check(body, feeds, CONSTANTS, kernel="attention")) == ["attention"]


@pytest.mark.parametrize("keys", [50, 500])
def test_a_nan_in_a_live_key_reaches_a_single_query(keys):
    feeds = heads(1, 3, 1, keys, 16, 16) | {"m": np.where(np.arange(keys) < 40, np.float32(0), LOWEST)}
    feeds["k"][0, 1, 39, 5] = np.nan
    model = build(f"{SCORES}  a = Add(s, m)  w = Softmax(a)  y = MatMul(w, v)", feeds, CONSTANTS)
    assert np.isnan(gw.compile(model, threads=2).run(feeds)["y"]).mean((0, 2, 3)).tolist() == [0, 1, 0]
