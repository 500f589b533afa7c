import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,6,S,4] q, float[B,2,T,4] e0, float[B,2,T,4] v0"
ATTEND = """t = Transpose<perm=[0,1,3,2]>(e)  c = Mul(t, #0.5)  m = MatMul(q, c)  s = Add(m, mask)
    p = Softmax<axis=3>(s)  y = MatMul(p, v)"""


def repeated(axis, counts):
    steps = "{0}1 = Unsqueeze({0}0, #[{1}])  {0}2 = Expand({0}1, #[{2}])  {0} = Reshape({0}2, #[0,6,-1,4])"
    return "  ".join(steps.format(name, axis, counts) for name in "ev")


@pytest.mark.parametrize("mask", ["T", "S,T", "6,S,T", "B,1,1,T", "B,6,S,T"])
def test_shared_heads_are_read_in_place(mask):
    outcome = fuse(f"{INPUTS}, float[{mask}] mask", f"{repeated(2, '1,1,3,1,1')}  {ATTEND}")
    assert outcome.steps == ["attention: Mul MatMul Add Softmax MatMul"]
    assert not outcome.nodes("Expand")


def test_refuses_heads_that_are_tiled_instead():
    outcome = fuse(f"{INPUTS}, float[T] mask", f"{repeated(1, '1,3,1,1,1')}  {ATTEND}")
    assert len(outcome.nodes("Expand")) == 2
