import pytest

from tests.backends.cpu.cases import fuse

INPUTS = "float[B,4,5,6] x, float[4,4,3,3] kw"


@pytest.mark.parametrize(
    ("pad", "opset"),
    [
        ("Pad(x, #[0,0,0,1,0,0,2,3])", 11),
        ("Pad(x, #[1,2,0,3], #0, #[-1,2])", 18),
        ("Pad<pads=[0,0,0,1,0,0,2,3]>(x)", 10),
    ],
)
def test_folds_zeros(pad, opset):
    body = f"p = {pad}  y = Conv<pads=[1,0,0,1], strides=[2,2]>(p, kw)"
    assert fuse(INPUTS, body, opset=opset).steps == ["conv: Conv"]


@pytest.mark.parametrize(
    ("pad", "attributes", "reason"),
    [
        ("Pad(x, #[0,0,1,1,0,0,1,1], #1)", "", "P does not pad with zeros"),
        ('Pad<mode="edge">(x, #[0,0,1,1,0,0,1,1])', "", "P does not pad with zeros"),
        ("Pad(x, #[1,0,1,1,0,0,1,1])", "", "P pads the batch or the channels"),
        ("Pad(x, #[0,0,-1,1,0,0,1,1])", "", "P crops"),
        ("Pad(x, #[0,0,1,1,0,0,1,1])", '<auto_pad="SAME_UPPER">', "Y works out its own padding"),
    ],
)
def test_refuses(pad, attributes, reason):
    outcome = fuse(INPUTS, f"p = {pad}  y = Conv{attributes}(p, kw)")
    assert outcome.steps == ["Pad", "conv: Conv"]
    assert f"fold_pad: {reason}" in outcome.reasons
