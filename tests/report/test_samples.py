import numpy as np
import pytest

import graphweld as gw
from graphweld.report.samples import sample_feeds
from tests.small_models import normal, parse


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}


def test_text():
    model = parse(
        """g (int64[b, s] words, int64[b, s] attention_mask, int32[b, s] position_ids, float[7, 2] table) => (float y) {
            flat = Flatten(words)
            y = Gather(table, flat)
        }""",
        table=normal(7, 2),
    )
    feeds = sample_feeds(gw.load(model), {"words": (3, 50)})
    assert shapes_of(feeds) == dict.fromkeys(["words", "attention_mask", "position_ids"], (3, 50))
    assert set(feeds["words"].flat) == set(range(7))
    assert (feeds["attention_mask"] == 1).all()
    assert feeds["position_ids"].dtype == np.int32
    assert feeds["position_ids"][2].tolist() == list(range(50))


def test_a_partitioned_model_gets_the_same_data():
    model = parse("g (int64[9] ids) => (float[9, 2] y) { y = Gather(table, ids) }", table=normal(7, 2))
    grouped = gw.partition(model, [gw.ByOpName(["Gather"])])
    assert sample_feeds(grouped)["ids"].tolist() == sample_feeds(gw.load(model))["ids"].tolist()


def test_an_image_with_every_axis_free():
    model = parse("g (float[a, b, c, d] x) => (float y) { y = Conv(x, w) }", w=normal(4, 5, 3, 3))
    assert shapes_of(sample_feeds(gw.load(model))) == {"x": (1, 5, 224, 224)}


def test_a_decoder_has_a_mask_as_long_as_its_cache_and_its_new_token():
    model = parse("g (int64[b, seq] ids, int64[b, t] mask, float[b, 2, past, 4] key) => (float y) { y = Abs(key) }")
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "past + 1"
    assert shapes_of(sample_feeds(gw.load(model))) == {"ids": (1, 1), "mask": (1, 17), "key": (1, 2, 16, 4)}
    assert sample_feeds(gw.load(model), {"key": (2, 2, 5, 4)})["mask"].shape == (2, 6)


def test_an_input_of_unknown_rank():
    model = gw.load(parse("g (float[] x) => (float[] y) { y = Abs(x) }"))
    with pytest.raises(gw.GraphweldError, match="--shape x="):
        sample_feeds(model)
    assert sample_feeds(model, {"x": ()})["x"].shape == ()


def test_the_width_of_cached_heads_follows_from_the_queries():
    model = parse(
        """g (float[b, s, 48] q, float[b, 1, past, width] k, float[b, 1, past, width] v, int32[b] n, int32 t) => (y) {
            y, a, c = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 1> (q, , , k, v, n, t)
        }"""
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    assert sample_feeds(gw.load(model))["k"].shape == (1, 1, 16, 8)
