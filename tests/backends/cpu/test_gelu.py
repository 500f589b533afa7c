import pytest

from tests.backends.cpu.cases import fuse

SPELLINGS = [
    "d = Div(x, #1.4142135)  e = Erf(d)  o = Add(e, #1)  p = Mul(x, o)  y = Mul(p, #0.5)",
    "h = Mul(#0.5, x)  d = Mul(x, #0.70710678)  e = Erf(d)  o = Add(#1, e)  y = Mul(o, h)",
    "d = Mul(x, #0.70710678)  e = Erf(d)  h = Mul(e, #0.5)  o = Add(h, #0.5)  y = Mul(o, x)",
    """h = Mul(x, #0.5)  p = Pow(x, #3)  c = Mul(p, #0.044715)  a = Add(x, c)  s = Mul(a, #0.7978846)  t = Tanh(s)
        o = Add(t, #1)  y = Mul(h, o)""",
]


@pytest.mark.parametrize("body", SPELLINGS)
def test_takes_each_spelling_whole(body):
    (step,) = fuse("float[S,T] x", body).steps
    assert step.startswith("gelu:")


def test_another_offset_is_a_plain_chain():
    assert fuse("float[S,T] x", SPELLINGS[0].replace("#1)", "#2)")).steps == ["elementwise: Div Erf Add Mul Mul"]
