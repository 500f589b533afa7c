"""Attention operators that write their caches in place, against the plain loop in ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest

import graphweld as gw
from graphweld.runtime.regions.segment import Segment
from graphweld.runtime.regions.table import NativeTable
from tests.kernels.support import assert_close
from tests.peer import peer_session

HEADER = '<ir_version: 10, opset_import: ["" : 24, "com.microsoft" : 1]>'
STEPS = [40, *[1] * 8, 3, 1, 215, 1, 1]
TOKENS = np.random.default_rng(0).standard_normal((2, sum(STEPS), 64)).astype(np.float32)


def grouped(kind="float"):
    caches = [
        f"{kind}[b, 1, {axis}, size] {tense}_{name}"
        for tense, axis in (("past", "p"), ("present", "t"))
        for name in ("key", "value")
    ]
    return onnx.parser.parse_model(f"""{HEADER}
        case ({kind}[b, s, 64] x, int64[b, t] attention_mask, {", ".join(caches[:2])})
          => ({kind}[b, s, 32] y, {", ".join(caches[2:])}) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
            kept = ReduceSum <keepdims = 0> (attention_mask, axis)
            last = Sub (kept, one)
            counts = Cast <to = 6> (last)
            shape = Shape (attention_mask)
            wide = Gather (shape, one)
            total = Cast <to = 6> (wide)
            packed = Sin (x)
            attended, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 1> (packed, "", "", past_key, past_value, counts, total)
            y = Sin (attended)
        }}""")


SPLIT = """query, key, value = Split <axis = 2> (x, widths)"""
APPENDING = onnx.parser.parse_model(f"""{HEADER}
    case (float[b, s, 64] x, float[b, 1, p, 16] past_key, float[b, 1, p, 16] past_value)
      => (float[b, s, 32] y, float[b, 1, t, 16] present_key, float[b, 1, t, 16] present_value)
      <int64[3] widths = {{32, 16, 16}}> {{
        {SPLIT}
        y, present_key, present_value = Attention <is_causal = 1, q_num_heads = 2, kv_num_heads = 1>
            (query, key, value, "", past_key, past_value)
    }}""")


def scattering(slots=300, result="Identity (attended)"):
    return onnx.parser.parse_model(f"""{HEADER}
        case (float[b, s, 64] x, int64[b] write_indices, int64[b] nonpad_kv_seqlen,
              float[b, {slots}, 16] past_key, float[b, {slots}, 16] past_value)
          => (float[b, s, 32] y, float[b, {slots}, 16] present_key, float[b, {slots}, 16] present_value)
          <int64[3] widths = {{32, 16, 16}}> {{
            {SPLIT}
            present_key = TensorScatter <axis = 1> (past_key, key, write_indices)
            present_value = TensorScatter <axis = 1> (past_value, value, write_indices)
            attended = Attention <is_causal = 1, q_num_heads = 2, kv_num_heads = 1>
                (query, present_key, present_value, "", "", "", nonpad_kv_seqlen)
            y = {result}
        }}""")


def plain_loop(model, run, batch=1, steps=STEPS):
    """Yields each step's tokens and result."""
    names = [value.name for value in model.graph.input]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
    past = [np.zeros((batch, 300, 16) if "write_indices" in names else (batch, 1, 0, 16), dtype)] * 2
    for end, count in zip(np.cumsum(steps), steps, strict=True):
        feeds = {
            "x": TOKENS[:batch, end - count : end].astype(dtype),
            "attention_mask": np.ones((batch, end), np.int64),
            "write_indices": np.full(batch, end - count),
            "nonpad_kv_seqlen": np.full(batch, end),
            "total_sequence_length": np.array(end, np.int32),
            "past_key": past[0],
            "past_value": past[1],
        }
        y, *past = run({name: feeds[name] for name in names})
        yield feeds["x"], y


def judge(model):
    peer = peer_session(model)
    return lambda feeds: peer.run(None, feeds)


def with_total_given():
    model = grouped()
    model.graph.input.append(onnx.helper.make_tensor_value_info("total_sequence_length", onnx.TensorProto.INT32, []))
    del model.graph.node[3:6]
    model.graph.node[4].input[6] = "total_sequence_length"
    return model


def multi_head():
    return onnx.parser.parse_model(f"""{HEADER}
        case (float[b, s, 64] x, float[b, 1, p, 16] past_key, float[b, 1, p, 16] past_value)
          => (float[b, s, 16] y, float[b, 1, t, 16] present_key, float[b, 1, t, 16] present_value) {{
            query, key, value, rest = Split <axis = 2, num_outputs = 4> (x)
            y, present_key, present_value = com.microsoft.MultiHeadAttention <num_heads = 1, unidirectional = 1>
                (query, key, value, "", "", "", past_key, past_value)
        }}""")


MODELS = {
    "grouped": grouped(),
    "float16": grouped("float16"),
    "total given": with_total_given(),
    "appending": APPENDING,
    "scattering": scattering(),
    "multi-head": multi_head(),
}


@pytest.fixture
def plans(monkeypatch):
    made, finish = [], Segment._finish
    monkeypatch.setattr(Segment, "_finish", lambda *arguments: made.append(finish(*arguments)) or made[-1])
    return made


@pytest.mark.parametrize("guard", ["0", "1"])
@pytest.mark.parametrize("cache", ["float32", "float16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream(name, cache, guard, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_GUARD", guard)
    model = MODELS[name]
    stream = gw.compile(model, threads=2).stream(cache=cache)
    for x, right in plain_loop(model, judge(model)):
        assert_close(stream.run({"x": x})["y"], right, 4e-3 if "float16" in (name, cache) else 1e-5)
    stream.rewind(stream.length - 1)
    assert_close(stream.run({"x": x})["y"], right, 4e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_token_needs_no_plan_and_no_copy_of_the_cache(name, plans):
    session, steps = gw.compile(MODELS[name], threads=2), [70, *[1] * 30]
    stream, addresses = session.stream(), set()
    rights = plain_loop(MODELS[name], judge(MODELS[name]), 2, steps)
    ours = plain_loop(MODELS[name], lambda feeds: session.run(feeds).values(), 2, steps)
    for (x, right), (_, got) in zip(rights, ours, strict=True):
        assert_close(got, right, 4e-3)
        assert_close(stream.run({"x": x})["y"], right, 4e-3)
        addresses.add(stream._values["past_key"].storage.address)
    assert len(addresses) == 1
    assert len(plans) <= 5
    assert [type(step) for step in plans[-1]._steps].count(NativeTable) == 1


def types_in(function):
    return [node.op_type for node in function]


def test_the_casts_of_a_float16_model_join_the_operator():
    parted = gw.partition(MODELS["float16"])
    (group,) = (function for function in parted.functions.values() if "GroupQueryAttention" in types_in(function))
    assert types_in(group) == ["Cast", "GroupQueryAttention", "Cast"]


def test_a_padded_batch():
    model, mask = MODELS["grouped"], np.arange(30) < np.array([[30], [11]])
    stream, run, past = gw.compile(model).stream(), judge(model), [np.zeros((2, 1, 0, 16), np.float32)] * 2
    for start, end in ((0, 30), (30, 31), (31, 32)):
        feeds = {
            "x": TOKENS[:, start:end],
            "attention_mask": np.pad(mask, [(0, 0), (0, end - 30)], constant_values=1).astype(np.int64),
        }
        right, *past = run(feeds | {"past_key": past[0], "past_value": past[1]})
        assert_close(stream.run(feeds)["y"], right)


def test_a_full_buffer_is_an_error_that_leaves_the_stream_as_it_was():
    stream = gw.compile(scattering(10)).stream()
    stream.run({"x": TOKENS[:1, :9]})
    right = stream.fork().run({"x": TOKENS[:1, 9:10]})["y"]
    with pytest.raises(gw.GraphweldError, match="write_indices lead outside the cache"):
        stream.run({"x": TOKENS[:1, 20:22]})
    np.testing.assert_array_equal(stream.run({"x": TOKENS[:1, 9:10]})["y"], right)


def test_a_buffer_of_free_size_is_given_once():
    stream = gw.compile(scattering("slots")).stream()
    with pytest.raises(gw.GraphweldError, match="does not fix the length of 'past_key'"):
        stream.run({"x": TOKENS[:1, :2]})
    first = dict.fromkeys(("past_key", "past_value"), np.zeros((1, 300, 16), np.float32))
    for x, right in plain_loop(scattering(), judge(scattering()), steps=[5, 1, 1]):
        assert_close(stream.run({"x": x, **first})["y"], right)
        first = {}


def test_a_buffer_that_another_node_reads_is_not_overwritten():
    model = scattering(result="Add (attended, old)")
    model.graph.node.insert(3, onnx.helper.make_node("ReduceSum", ["past_key"], ["old"]))
    stream = gw.compile(model).stream()
    for x, right in plain_loop(model, judge(model), steps=[5, 1, 1]):
        assert_close(stream.run({"x": x})["y"], right)
