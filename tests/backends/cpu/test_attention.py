import pytest

from tests.backends.cpu.cases import fuse

HEADS = "float[B,3,S,4] q, float[B,3,T,4] e, float[B,3,T,6] v"
KEYS = "t = Transpose<perm=[0,1,3,2]>(e)"
WEIGH = "p = Softmax<axis=3>(s)  y = MatMul(p, v)"
GUARD = "p = Softmax(s)  n = IsNaN(p)  w = Where(n, {}, p)  y = MatMul(w, v)"


@pytest.mark.parametrize(
    ("more", "scores", "operators"),
    [
        ("", "s = MatMul(q, t)", "MatMul"),
        ("", "m = MatMul(q, t)  s = Div(m, #2)", "MatMul Div"),
        ("", "a = Mul(#0.5, q)  s = MatMul(a, t)", "Mul MatMul"),
        ("", "a = Mul(q, #0.7)  b = Div(t, #1.4)  s = MatMul(a, b)", "Mul Div MatMul"),
        (", float[B,1,1,T] mask", "m = MatMul(q, t)  s = Add(mask, m)", "MatMul Add"),
        (
            ", float[3,S,T] bias, float[S,T] mask",
            "m = MatMul(q, t)  a = Add(m, bias)  s = Add(a, mask)",
            "MatMul Add Add",
        ),
        (", bool[S,T] mask", "m = MatMul(q, t)  s = Where(mask, m, #-1e9)", "MatMul Where"),
        ("", "m = MatMul(q, t)  c = Tanh(m)  s = Mul(c, #5)", "MatMul Tanh Mul"),
    ],
)
def test_takes_scales_masks_and_biases(more, scores, operators):
    outcome = fuse(HEADS + more, f"{KEYS}  {scores}  {WEIGH}", opset=11)
    assert outcome.steps == [f"attention: {operators} Softmax MatMul"]


def test_takes_a_causal_mask_and_the_guard_against_nan():
    mask = """rows = Shape<start=2, end=3>(q)  columns = Shape<start=2, end=3>(e)  size = Concat<axis=0>(rows, columns)
        low = Expand(#-inf, size)  mask = Trilu(low, #i0)"""
    outcome = fuse(HEADS, f"{KEYS}  {mask}  m = MatMul(q, t)  s = Add(m, mask)  {GUARD.format('#0')}")
    assert outcome.steps == ["attention: MatMul Add Softmax IsNaN Where MatMul"]


def test_takes_heads_that_are_split_from_one_tensor():
    heads = "  ".join(
        f"r{name} = Reshape({name}0, #[0,0,2,4])  {name} = Transpose<perm=[0,2,1,3]>(r{name})" for name in "qev"
    )
    body = f"q0, e0, v0 = Split<axis=-1, num_outputs=3>(x)  {heads}  {KEYS}  s = MatMul(q, t)  {WEIGH}"
    assert fuse("float[B,S,24] x", body).steps == ["attention: MatMul Softmax MatMul"]


def test_takes_the_attention_operator():
    assert any(step.startswith("attention") for step in fuse(HEADS, "y = Attention(q, e, v)", opset=23).steps)


def test_a_scale_between_reshape_and_transpose_keeps_its_place():
    queries = "r = Reshape(x, #[0,0,3,4])  a = Mul(r, #0.5)  q = Transpose<perm=[0,2,1,3]>(a)"
    body = f"{queries}  {KEYS}  s = MatMul(q, t)  {WEIGH}"
    outcome = fuse("float[B,S,12] x, float[B,3,T,4] e, float[B,3,T,6] v", body)
    assert outcome.steps == ["Mul", "attention: MatMul Softmax MatMul"]


def test_weights_that_are_wanted_leave_three_steps():
    outcome = fuse(HEADS, f"{KEYS}  m = MatMul(q, t)  s = Mul(m, #0.5)  {WEIGH}", "p, y")
    assert outcome.steps == ["query_key: MatMul Mul", "rows: Softmax", "value_attention: MatMul"]
    assert "attention: p is also a graph output" in outcome.reasons


@pytest.mark.parametrize(
    ("rest", "opset", "reason"),
    [
        ("p = Softmax<axis=2>(s)  y = MatMul(p, v)", 20, None),
        ("p = Softmax(s)  y = MatMul(p, v)", 11, None),
        (GUARD.format("#1"), 20, "W changes the weights after P"),
        ("p = Softmax(s)  y = MatMul(v, p)", 20, "Y does not read p as input 0"),
        ("p = Softmax(s)  y = MatMul(p, p)", 20, "p is not a matrix of values"),
    ],
)
def test_refuses_lookalikes(rest, opset, reason):
    outcome = fuse("float[B,3,4,4] q, float[B,3,4,4] e, float[B,3,4,4] v", f"s = MatMul(q, e)  {rest}", opset=opset)
    assert not any(step.startswith("attention") for step in outcome.steps)
    assert reason is None or f"attention: {reason}" in outcome.reasons


def test_refuses_a_mask_that_widens_the_scores():
    inputs = "float[1,S,4] q, float[1,4,T] t, float[1,T,6] v, float[2,3,S,T] mask"
    outcome = fuse(inputs, f"m = MatMul(q, t)  s = Add(m, mask)  {WEIGH}")
    assert "attention: P broadcasts m to a larger shape" in outcome.reasons
