import runpy
from pathlib import Path

import numpy as np
import pytest

import graphweld as gw
from tests.graph.support import parse
from tests.peer import run_peer
from tests.small_models import normal

AddNorm = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "add_norm.py"))["AddNorm"]
WHOLE = "y = LayerNormalization<epsilon=0.5>(s, gain, shift)"
SPELLED = """m = ReduceMean<axes=[-1]>(s)  d = Sub(s, m)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)
    e = Add(v, half)  r = Sqrt(e)  z = Div(d, r)  g = Mul(z, gain)  y = Add(g, shift)"""


def is_fused(norm, **constants):
    numbers = {"two": np.float32(2), "half": np.float32(0.5), "gain": normal(8), "shift": normal(2, 8)[1]}
    model = parse(f"(float[n,8] a, float[n,8] b) => (y) {{ s = Add(a, b)  {norm} }}", opset=17, **numbers | constants)
    feeds = dict(zip("ab", normal(2, 8, 8), strict=True))
    session = gw.compile(model, [AddNorm(), "cpu"])
    np.testing.assert_allclose(session.run(feeds)["y"], run_peer(model, feeds)[0], atol=1e-4, rtol=1e-4)
    return [step.tier for step in session.placement()] == ["plugin"]


@pytest.mark.parametrize(
    "norm",
    [WHOLE, SPELLED, SPELLED.replace("Pow(d, two)", "Mul(d, d)").replace("(z, gain)", "(gain, z)").replace("-1", "1")],
)
def test_each_spelling_gives_its_operands_and_epsilon(norm):
    assert is_fused(norm)


@pytest.mark.parametrize(
    ("old", "new"),
    [("[-1]>(p)", "[0]>(p)"), ("[-1]>(s)", "[-1], keepdims=0>(s)"), ("Sub(s, m)", "Sub(a, m)"), ("(d, r)", "(s, r)")],
)
def test_a_lookalike_is_refused(old, new):
    assert not is_fused(SPELLED.replace(old, new))


def test_other_constants_are_refused():
    assert not is_fused(SPELLED, two=np.float32(4))
    assert not is_fused(SPELLED, gain=normal(8, 1))
