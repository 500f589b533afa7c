from tests.backends.cpu.cases import fuse

INPUTS = "float[B,8,7,9] x, float[24,8,1,1] ke, float[24,1,3,3] kd, float[8,24,1,1] kn"
EXPAND = "e = Conv(x, ke)  a = Clip(e, #0, #6)"
FILTER = "d = Conv<group=24, pads=[1,1,1,1]>(a, kd)  b = Clip(d, #0, #6)"
BLOCK = f"{EXPAND}  {FILTER}  p = Conv(b, kn)  y = Add(p, x)"


def test_takes_the_block_with_its_residual():
    assert fuse(INPUTS, BLOCK).steps == ["inverted_block: Conv Clip Conv Clip Conv Add"]


def test_takes_depthwise_and_project_when_the_wide_tensor_is_wanted():
    outcome = fuse(INPUTS, BLOCK, "a, y")
    assert outcome.steps == ["conv: Conv Clip", "inverted_block: Conv Clip Conv Add"]
    assert "inverted_block: a is also a graph output" in outcome.reasons


def test_refuses_a_strided_projection():
    outcome = fuse(INPUTS, f"{EXPAND}  {FILTER}  y = Conv<strides=[2,2]>(b, kn)")
    assert outcome.steps == ["conv: Conv Clip", "conv: Conv Clip", "conv: Conv"]


def test_refuses_an_epilogue_that_reads_a_wide_tensor():
    outcome = fuse(f"{INPUTS}, float[24,24,1,1] kq", f"{EXPAND}  {FILTER}  p = Conv(b, kq)  y = Add(p, a)")
    assert outcome.steps == ["conv: Conv Clip", "inverted_block: Conv Clip Conv Add"]
