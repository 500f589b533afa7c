import numpy as np
import pytest

from graphweld.graph.queries import constant_of
from tests.graph.support import check_prepared, operators, parse


def test_the_transpose_of_keys_is_one_node():
    model = parse(
        """(float[b,s,2,4] x) => (y) {
            k = Transpose<perm=[0,2,1,3]>(x)
            lead = Shape<end=2>(k)  tokens = Shape<start=2, end=3>(k)
            flat = Concat<axis=0>(rest, tokens, four)  f = Reshape(k, flat)  t = Transpose<perm=[0,2,1]>(f)
            back = Concat<axis=0>(lead, four, tokens)  y = Reshape(t, back) }""",
        rest=[-1],
        four=[4],
    )
    assert operators(check_prepared(model, x=(3, 5, 2, 4))) == {"Transpose": 1}


def test_a_reshape_that_reorders_the_leading_axes_stays():
    text = "(float[2,3,4,5] x) => (y) { f = Reshape(x, flat)  t = Transpose<perm=[0,2,1]>(f)  y = Reshape(t, back) }"
    assert len(check_prepared(parse(text, flat=[6, 4, 5], back=[3, 2, 5, 4]), x=(2, 3, 4, 5)).graph) == 3


@pytest.mark.parametrize("batch", [0, 3])
def test_a_computed_target_becomes_a_constant(batch):
    text = "(float[b,s,8] x) => (y) { lead = Shape<end=2>(x)  t = Concat<axis=0>(lead, heads)  y = Reshape(x, t) }"
    (reshape,) = check_prepared(parse(text, heads=[2, 4]), x=(batch, 5, 8)).graph
    assert constant_of(reshape.inputs[1]).tolist() == [0, 0, 2, 4]


def test_a_target_that_an_empty_batch_needs_stays():
    text = """(float[b,s,8] x) => (y) {
        lead = Shape<end=2>(x)  t = Mul(lead, factors)  y = Reshape<allowzero=1>(x, t) }"""
    assert "Shape" in operators(check_prepared(parse(text, factors=[1, 8]), x=(0, 5, 8)))


@pytest.mark.parametrize("opset", [9, 20])
def test_sizes_are_read_from_the_inputs(opset):
    text = """(float[b,s] x) => (y, z) {
        r = Relu(x)  both = Concat<axis=1>(r, r)  shape = Shape(both)  y = Expand(k, shape)  z = Neg(both) }"""
    result = check_prepared(parse(text, opset, k=np.float32(1)), x=(2, 3))
    assert {node.inputs[0].name for node in result.graph if node.op_type == "Shape"} == {"x"}
