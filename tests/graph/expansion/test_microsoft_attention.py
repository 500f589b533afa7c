import numpy as np
import pytest

from tests.graph.support import check_expanded
from tests.small_models import normal

X, WEIGHTS, BIAS = normal(2, 4, 8), normal(8, 24) / 2, normal(24)
QUERY, KEY, VALUE = normal(3, 2, 4, 8)
MASKS = {
    "none": None,
    "lengths": np.array([4, 2], np.int32),
    "ends and starts": np.array([4, 3, 1, 0], np.int32),
    "keys": np.array([[1, 1, 0, 1], [1, 0, 0, 0]], np.int32),
    "pairs": np.array([np.tri(4), np.ones((4, 4))], np.int32),
}


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask, opset):
    check_expanded("Attention", [X, WEIGHTS, BIAS, MASKS[mask]], [3], opset, constants=[1, 2], num_heads=2)


def test_attention_with_unequal_widths_a_scale_and_a_bias():
    inputs = [X, WEIGHTS, BIAS, MASKS["keys"], None, normal(1, 2, 4, 4)]
    check_expanded("Attention", inputs, [3], 14, constants=[1, 2], num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.3)


@pytest.mark.parametrize("mask", [None, np.array([[1] * 7, [0, 0, *[1] * 5]], np.int32)])
def test_causal_attention_with_a_past(mask):
    inputs = [X, WEIGHTS, BIAS, mask, normal(2, 2, 2, 3, 4)]
    check_expanded("Attention", inputs, [3, 5], 14, constants=[1, 2], num_heads=2, unidirectional=1)


@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "pairs"])
def test_multi_head_attention(mask):
    inputs = [QUERY, KEY, VALUE, BIAS, MASKS[mask], normal(2, 1, 4, 4)]
    check_expanded("MultiHeadAttention", inputs, [3], 14, constants=[3], num_heads=2)


def test_multi_head_attention_with_a_cache():
    inputs = [QUERY, KEY, VALUE, BIAS, None, None, *normal(2, 2, 2, 3, 4)]
    check_expanded("MultiHeadAttention", inputs, [3, 4, 4], 14, constants=[3], num_heads=2, unidirectional=1)


def test_cross_attention_to_keys_that_are_already_split():
    check_expanded("MultiHeadAttention", [QUERY, *normal(2, 2, 2, 7, 4), BIAS], [3], 14, constants=[3], num_heads=2)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        (X, np.array([3]), {}),
        (normal(2, 3, 4, 4), np.array([[0, 1, 2, 3], [5, 5, 1, 0]]), {}),
        (normal(2, 4, 12), np.array([1]), {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embedding(x, positions, attributes, interleaved):
    inputs = [x, positions, *normal(2, 9, 2)]
    check_expanded("RotaryEmbedding", inputs, [x.ndim], 14, constants=[2, 3], interleaved=interleaved, **attributes)


@pytest.mark.parametrize("attributes", [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 2.0}])
@pytest.mark.parametrize(
    ("new", "room", "lengths"),
    [(3, 0, [3, 3]), (1, 4, [5, 5]), (1, 4, [5, 2]), (2, 3, [5])],
    ids=["prompt", "step", "uneven step", "second prompt"],
)
def test_group_query_attention(new, room, lengths, attributes):
    batch = len(lengths)
    past = normal(2, batch, 2, room, 16)
    inputs = [normal(batch, new, 64), *normal(2, batch, new, 32), *past]
    inputs += [np.array(lengths, np.int32) - 1, np.array(max(lengths), np.int32)]
    inputs += list(normal(2, 9, 8)) if "do_rotary" in attributes else []
    constants = range(7, len(inputs))
    check_expanded(
        "GroupQueryAttention", inputs, [3, 4, 4], 14, constants=constants, num_heads=4, kv_num_heads=2, **attributes
    )


def test_group_query_attention_with_packed_projections():
    inputs = [normal(2, 3, 64), None, None, *normal(2, 2, 2, 0, 8), np.array([2, 2], np.int32), np.array(3, np.int32)]
    check_expanded("GroupQueryAttention", inputs, [3, 4, 4], 21, num_heads=4, kv_num_heads=2)
