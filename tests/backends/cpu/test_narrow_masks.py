import pytest

from tests.backends.cpu.cases import fuse

HEADS = "float[B,3,S,4] q, float[B,3,4,S] t, float[B,3,S,4] v, bool[B,S] real"
START = "m = MatMul(q, t)  padding = Unsqueeze(real, #[1,2])  whole = Shape(m)"
END = "s = Add(m, mask)  p = Softmax(s)  y = MatMul(p, v)"
POSITIONS = (
    "n = Gather(whole, #i2)  r = Range(#i{}, n, #i1)  rows = Unsqueeze(r, #[1])  valid = GreaterOrEqual(rows, #i{})"
)


def mask_shape(outcome):
    (call,) = [node for node in outcome.model.graph if node.name.startswith("attention")]
    assert outcome.steps[-1] == "attention: MatMul Add Softmax MatMul"
    return [str(size) for size in call.inputs[2].shape]


@pytest.mark.parametrize(
    "mask",
    [
        "wide = Expand(padding, whole)  f = Cast<to=1>(wide)  i = Sub(#1, f)  mask = Mul(i, #-1e9)",
        f"{POSITIONS.format(0, 0)}  both = And(valid, padding)  mask = Where(both, #0, #-1e9)",
    ],
)
def test_drops_the_repeated_axes(mask):
    assert mask_shape(fuse(HEADS, f"{START}  {mask}  {END}")) == ["B", "1", "1", "S"]


def test_keeps_a_factor_that_is_not_true_everywhere():
    mask = f"{POSITIONS.format(0, 1)}  both = And(valid, padding)  mask = Where(both, #0, #-1e9)"
    assert mask_shape(fuse(HEADS, f"{START}  {mask}  {END}")) == ["B", "1", "S", "S"]


def test_drops_a_mask_that_masks_nothing():
    mask = "ones = Expand(#1, whole)  all = Cast<to=9>(ones)  mask = Where(all, #0, #-1e9)"
    assert fuse(HEADS, f"{START}  {mask}  {END}").steps == ["attention: MatMul Softmax MatMul"]


@pytest.mark.parametrize(
    "masked", ["mask = Expand(#0, size)  s = Add(m, mask)", "c = Greater(#1, #0)  s = Where(c, m, r)"]
)
def test_keeps_an_axis_that_the_scores_lack(masked):
    body = f"m = MatMul(q, t)  size = Shape(r)  {masked}  y = Softmax(s)"
    outcome = fuse("float[1,S,4] q, float[1,4,S] t, float[B,S,S] r", body)
    assert outcome.steps[-1] in ("rows: Add Softmax", "rows: Where Softmax")
