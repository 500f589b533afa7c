import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,3,S,4] a, float[B,3,T,4] b, float[B,3,T,4] c, float[B,1,S,T] mask, float[B,3,S,T] like"
FLATTEN = """whole = Shape(like)  rows = Slice(whole, #[2], #[3])  columns = Slice(whole, #[3], #[4])
    short = Concat<axis=0>(#[-1], rows, #[4])  long = Concat<axis=0>(#[-1], columns, #[4])  back = Shape(a)
    flat = Concat<axis=0>(#[-1], rows, columns)
    q = Reshape(a, short)  e = Reshape(b, long)  v = Reshape(c, long)  t = Transpose<perm=[0,2,1]>(e)
    m = MatMul(q, t)"""
END = "p = Softmax<axis=-1>(s)  o = MatMul(p, v)  y = Reshape(o, back)"


@pytest.mark.parametrize("opset", [11, 20])
def test_attention_is_found_across_the_reshapes_around_its_mask(opset):
    outcome = fuse(
        INPUTS, f"{FLATTEN}  u = Reshape(m, whole)  w = Add(u, mask)  s = Reshape(w, flat)  {END}", opset=opset
    )
    assert outcome.steps == ["attention: MatMul Add Softmax MatMul"]
    assert not outcome.nodes("Reshape")


@pytest.mark.parametrize("opset", [11, 20])
def test_a_bias_for_each_joined_head_and_a_softmax_on_four_axes(opset):
    scores = "bias = Reshape(like, flat)  n = Add(m, bias)  u = Reshape(n, whole)  s = Add(u, mask)"
    end = "w = Softmax<axis=-1>(s)  p = Reshape(w, flat)  o = MatMul(p, v)  y = Reshape(o, back)"
    assert fuse(INPUTS, f"{FLATTEN}  {scores}  {end}", opset=opset).steps == [
        "attention: MatMul Add Add Softmax MatMul"
    ]


def test_refuses_a_softmax_on_other_rows():
    scores = "s = Reshape(m, #[0, -1])  w = Softmax<axis=-1>(s)  p = Reshape(w, flat)"
    outcome = fuse(INPUTS, f"{FLATTEN}  {scores}  o = MatMul(p, v)  y = Reshape(o, back)")
    assert not any(step.startswith("attention") for step in outcome.steps)
