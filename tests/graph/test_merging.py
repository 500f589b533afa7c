import numpy as np
import pytest

from tests.graph.support import check_prepared, operators, parse, prepared
from tests.small_models import normal


def test_repeated_chains_merge_through_equal_constants():
    text = "(float[n] x) => (y, z) { a = Add(x, p)  b = Add(x, q)  y = Relu(a)  z = Relu(b)  dead = Neg(x) }"
    result = check_prepared(parse(text, p=normal(1), q=normal(1)), x=(5,))
    assert operators(result) == {"Add": 1, "Relu": 1, "Identity": 1}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Sub(x, plus)", "Sub(plus, x)"),
        ("Div(x, plus)", "Div(x, minus)"),
        ("LeakyRelu<alpha=0.1>(x)", "LeakyRelu<alpha=0.2>(x)"),
        ("RandomNormalLike(x)", "RandomNormalLike(x)"),
        ("local.Mystery(x)", "local.Mystery(x)"),
    ],
)
def test_lookalikes_stay_apart(first, second):
    text = f"(float[n] x) => (y) {{ a = {first}  b = {second}  y = Max(a, b) }}"
    assert len(prepared(parse(text, plus=np.float32(0.0), minus=np.float32(-0.0))).graph) == 3


def test_a_branch_does_not_borrow_from_the_other():
    text = """(bool c, float[2] x) => (y) { y = If(c) <
        then_branch = t () => (p) { n = Neg(x)  p = Exp(n) }, else_branch = e () => (q) { n = Neg(x)  q = Abs(n) }> }"""
    assert operators(check_prepared(parse(text), c=np.array(False), x=(2,)))["Neg"] == 2
