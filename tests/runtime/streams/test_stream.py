from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import graphweld as gw
from graphweld.runtime.regions.caches import Cache
from graphweld.runtime.regions.plan import Plan
from tests.operators.oracle import normal
from tests.peer import run_peer

TOKENS = np.random.default_rng(0).integers(30, size=(2, 300))
LAYER = """
    e = Gather(words, input_ids)  p = Gather(places, position_ids)  h = Add(e, p)
    r = Reshape(h, heads)  q = Transpose<perm=[0,2,1,3]>(r)  v = Tanh(q)
    PRESENT
    t = Transpose<perm=[0,1,3,2]>(keys)  s = MatMul(q, t)
    total = Shape<start=1>(attention_mask)  count = Squeeze(total)  all = Range(zero, count, one)
    fresh = Shape<start=1>(input_ids)  first = Sub(total, fresh)  mine = Slice(all, first, total)
    rows = Unsqueeze(mine, last)  causal = LessOrEqual(all, rows)
    wide = Unsqueeze(attention_mask, middle)  real = Cast<to=9>(wide)  seen = And(causal, real)
    bias = Where(seen, nothing, lowest)  b = Add(s, bias)  w = Softmax(b)  logits = MatMul(w, values)"""
JOINED = "keys = Concat<axis=2>(past_key, q)  values = Concat<axis=-2>(past_value, v)"
PORTS = """(int64[b,n] input_ids, int64[b,total] attention_mask, int64[b,n] position_ids, {}
    float[b,2,past,8] past_key, float[b,2,past,8] past_value)
    => (float[b,2,n,8] logits, float[b,2,total,8] keys, float[b,2,total,8] values)"""


def parse(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> case {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def decoder(merged=False):
    branches = """keys, values = If(use_cache_branch) <
        then_branch = a () => (k1, v1) { k1 = Concat<axis=2>(past_key, q)  v1 = Concat<axis=2>(past_value, v) },
        else_branch = b () => (k2, v2) { k2 = Identity(q)  v2 = Identity(v) }>"""
    ports = PORTS.format("bool[1] use_cache_branch," if merged else "")
    return parse(
        f"{ports} {{ {LAYER.replace('PRESENT', branches if merged else JOINED)} }}",
        words=normal(30, 16),
        places=normal(300, 16, seed=1),
        heads=[0, 0, 2, 8],
        zero=0,
        one=1,
        last=[-1],
        middle=[1, 2],
        nothing=np.float32(0),
        lowest=np.finfo(np.float32).min,
    )


def all_at_once(tokens, mask=None):
    mask, empty = np.ones_like(tokens) if mask is None else mask, np.zeros((len(tokens), 2, 0, 8), np.float32)
    feeds = {"input_ids": tokens, "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    return run_peer(decoder(), feeds | {"past_key": empty, "past_value": empty})[0]


def feed(stream, tokens, start, end, step=1):
    parts = [stream.run({"input_ids": tokens[:, at : min(at + step, end)]})["logits"] for at in range(start, end, step)]
    return np.concatenate(parts, 2)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("cache", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_tokens_one_by_one_equal_all_at_once(merged, cache, tolerance):
    stream = gw.compile(decoder(merged), threads=2).stream(cache=cache)
    assert stream.state == {"past_key": "keys", "past_value": "values"}
    got = np.concatenate([feed(stream, TOKENS, 0, 240, 120), feed(stream, TOKENS, 240, 270)], 2)
    np.testing.assert_allclose(got, all_at_once(TOKENS[:, :270]), atol=tolerance)
    assert stream.length == 270
    assert {(type(held), held.storage.array.dtype.name) for held in stream._values.values()} == {(Cache, cache)}


def test_a_token_neither_plans_nor_moves_the_cache(monkeypatch):
    stream = gw.compile(decoder(), threads=2).stream()
    feed(stream, TOKENS, 0, 130, 129)
    storage = stream._values["past_key"].storage
    monkeypatch.setattr(Plan, "__init__", None)
    np.testing.assert_allclose(feed(stream, TOKENS, 130, 150), all_at_once(TOKENS[:, :150])[:, :, 130:], atol=1e-5)
    assert stream._values["past_key"].storage is storage


def test_padding_in_the_prompt_stays_masked():
    stream, mask = gw.compile(decoder()).stream(), np.ones((2, 9), np.int64)
    mask[0, :3] = 0
    stream.run({"input_ids": TOKENS[:, :5], "attention_mask": mask[:, :5]})
    np.testing.assert_allclose(feed(stream, TOKENS, 5, 9), all_at_once(TOKENS[:, :9], mask)[:, :, 5:], atol=1e-5)


def test_rewinding_and_forking():
    stream, other = gw.compile(decoder()).stream(), np.concatenate([TOKENS[:, :7], TOKENS[:, 50:60]], 1)
    feed(stream, TOKENS, 0, 12, 12)
    fork = stream.fork()
    stream.rewind(7)
    np.testing.assert_allclose(feed(stream, other, 7, 17), all_at_once(other)[:, :, 7:], atol=1e-5)
    np.testing.assert_allclose(feed(fork, TOKENS, 12, 15), all_at_once(TOKENS[:, :15])[:, :, 12:], atol=1e-5)
    stream.rewind(0)
    np.testing.assert_allclose(feed(stream, TOKENS[:1], 0, 4), all_at_once(TOKENS[:1, :4]), atol=1e-5)
    with pytest.raises(gw.GraphweldError, match="has 4 tokens"):
        stream.rewind(5)


def test_streams_share_a_session_among_threads():
    session = gw.compile(decoder(), threads=2)
    texts = [TOKENS[:1, start : start + 20 + start] for start in range(0, 40, 10)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda text: feed(session.stream(), text, 0, text.shape[1]), texts)
    for text, got in zip(texts, results, strict=True):
        np.testing.assert_allclose(got, all_at_once(text), atol=1e-5)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"input_ids": [[99], [0]]}, "out of range"),
        ({"input_ids": [[1], [1]], "attention_mask": [[1], [1]]}, "must cover the 6 so far"),
        ({"input_ids": [[1]]}, "node"),
        ({"ids": [[1], [1]]}, "no input 'ids'"),
    ],
)
def test_an_error_leaves_the_stream_as_it_was(feeds, message):
    stream = gw.compile(decoder()).stream()
    feed(stream, TOKENS, 0, 6)
    with pytest.raises(gw.GraphweldError, match=message):
        stream.run(feeds)
    np.testing.assert_allclose(feed(stream, TOKENS, 6, 8), all_at_once(TOKENS[:, :8])[:, :, 6:], atol=1e-5)


def recurrent(before, after):
    ports = f"(float[b,n] x, float[2,b] {before}) => (float[b] y, float[2,b] {after})"
    body = f"s = ReduceSum<keepdims=0>(x, last)  {after} = Add({before}, s)  y = ReduceMax<keepdims=0>({after}, first)"
    return parse(f"{ports} {{ {body} }}", last=[-1], first=[0])


@pytest.mark.parametrize(
    "names", [("state", "stateN"), ("h", "hn"), ("h0", "hn"), ("mean", "new_mean"), ("in_cache0", "out_cache0")]
)
def test_recurrent_state_is_found_by_name_and_goes_back_to_the_start_of_a_run(names):
    stream = gw.compile(recurrent(*names)).stream()
    assert [stream.run({"x": [[1, count]]})["y"].tolist() for count in (1, 2, 3)] == [[2], [5], [9]]
    fork = stream.fork()
    with pytest.raises(gw.GraphweldError, match="starts of recent runs"):
        stream.rewind(3)
    stream.rewind(2)
    assert [item.run({"x": [[10]]}) for item in (stream, fork)] == [{"y": 12}, {"y": 19}]


def test_the_caller_may_name_the_state_and_give_its_first_value():
    session = gw.compile(recurrent("audio_in", "audio_out"))
    with pytest.raises(gw.GraphweldError, match="Name them"):
        session.stream()
    with pytest.raises(gw.GraphweldError, match="no output 'z'"):
        session.stream(state={"audio_in": "z"})
    stream, first = session.stream(state={"audio_in": "audio_out"}), np.full((2, 1), 5, np.float32)
    assert [stream.run({"x": [[1]], "audio_in": first}), stream.run({"x": [[1]]})] == [{"y": 6}, {"y": 7}]
    assert (first == 5).all()


BODIES = {
    "the newest first": "present = Concat<axis=1>(x, past)  y = Tanh(present)",
    "a window": "c = Concat<axis=1>(past, x)  present = Slice(c, window, end, one)  y = Tanh(c)",
    "the input itself": "present = Identity(x)  y = Concat<axis=1>(past, x)",
    "the cache as an output": "present = Concat<axis=1>(past, x)  y = Identity(present)",
    "a host step as an output": "present = Concat<axis=1>(past, x)  y = Hardmax(past)",
    "a part that is lengthened too": """s = Slice(past, zero, last, one)  h = Hardmax(s)  a = ReduceSum(h)
        e = Exp(x)  c = Concat<axis=1>(s, e)  y = Add(c, a)  p = Add(x, a)  present = Concat<axis=1>(past, p)""",
}


@pytest.mark.parametrize("name", BODIES)
def test_state_that_is_no_plain_cache(name):
    ports = "(float[b,n,4] x, float[b,past,4] past) => (float[?,?,?] y, float[b,t,4] present)"
    model = parse(f"{ports} {{ {BODIES[name]} }}", zero=[0], one=[1], last=[-1], window=[-5], end=[99])
    stream, past, starts, results = gw.compile(model).stream(state={"past": "present"}), normal(2, 3, 4), [], []
    for number, count in enumerate([2, 1, 1, 3, 1, "rewind", 1, 1, "rewind", 1]):
        if count == "rewind":
            length, past = starts[-2]
            stream.rewind(length)
            continue
        starts.append((stream.length, past))
        x = normal(2, count, 4, seed=number + 1)
        got = stream.run({"x": x} if number else {"x": x, "past": past})["y"]
        right, past = run_peer(model, {"x": x, "past": past})
        results.append((got, right))
        x[...] = 99
    for got, right in results:
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-5)


def test_an_output_feeds_one_input():
    model = parse("(float[b] h, float[b] c) => (float[b] y) { y = Add(h, c) }")
    with pytest.raises(gw.GraphweldError, match="only one input"):
        gw.compile(model).stream(state={"h": "y", "c": "y"})
