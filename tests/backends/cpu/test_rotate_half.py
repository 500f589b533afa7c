import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,3,S,8] x, float[S,8] cos, float[B,1,S,8] sin"
SLICES = "low = Slice(x, #[0], #[4], #[3])  high = Slice(x, #[4], #[99], #[-1], #[1])"
ROTATE = "a = Mul(x, cos)  n = Neg(high)  r = Concat<axis=-1>(n, low)  b = Mul(r, sin)  y = Add(a, b)"


@pytest.mark.parametrize("halves", [SLICES, "low, high = Split<axis=3, num_outputs=2>(x)"])
def test_a_rotary_embedding_is_one_pass(halves):
    assert fuse(INPUTS, f"{halves}  {ROTATE}").steps == ["elementwise: Mul Mul Mul Add"]


@pytest.mark.parametrize(
    "halves",
    [
        "high, low = Split<axis=3, num_outputs=2>(x)",
        "low = Slice(x, #[0], #[3], #[3])  high = Slice(x, #[3], #[8], #[3])",
        "low = Slice(x, #[0], #[8], #[3], #[2])  high = Slice(x, #[1], #[8], #[3], #[2])",
    ],
)
def test_refuses_other_parts(halves):
    assert "Concat" in fuse(INPUTS, f"{halves}  {ROTATE}").steps
