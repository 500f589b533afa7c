import numpy as np
import pytest

from graphweld import GraphweldError
from tests.graph.support import assert_close, check_prepared, operators, parse, prepared
from tests.peer import run_peer
from tests.small_models import normal

HEADER = '<domain: "local", opset_import: ["" : 20, "local" : 1]>'


def test_nested_calls_pass_on_attributes_defaults_and_omitted_inputs():
    model = parse(
        f"""(float[n] x) => (y, z) {{ y = local.Outer<slope=0.5>(x)  z = local.Inner(y, high) }}
        {HEADER} Outer <slope> (x) => (y) {{ t = Neg(x)  y = local.Inner<alpha: float = @slope>(t) }}
        {HEADER} Inner <alpha: float = 0.25> (x, limit) => (y) {{
            t = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(t, , limit) }}""",
        high=normal(1)[0],
    )
    result = check_prepared(model, x=(9,))
    assert operators(result) == {"Neg": 1, "LeakyRelu": 2, "Clip": 2}
    assert not result.functions


def test_overloads_are_told_apart():
    model = parse(
        """(float[n] x) => (y) { t = local.Step:down(x)  y = local.Step:up(t) }
        <domain: "local", overload: "down", opset_import: ["" : 20]> Step (x) => (y) { y = Floor(x) }
        <domain: "local", overload: "up", opset_import: ["" : 20]> Step (x) => (y) { y = Exp(x) }"""
    )
    assert [node.op_type for node in prepared(model).graph] == ["Floor", "Exp"]


def test_a_function_may_return_its_input_and_hold_a_branch():
    model = parse(
        f"""(float[n] x, bool c) => (y, z) {{ a, y = local.Pick(x, c)  z, b = local.Pick(y, c) }}
        {HEADER} Pick (x, c) => (x, y) {{
            y = If(c) <then_branch = t () => (p) {{ p = Neg(x) }}, else_branch = e () => (p) {{ p = Exp(x) }}> }}"""
    )
    x = normal(3)
    assert_close(run_peer(prepared(model), {"x": x, "c": np.array(True)}), [-x, -x])


def chain(depth, calls):
    text = f"(float[1] x) => (y) {{ y = local.F{depth}(x) }} {HEADER} F0 (x) => (y) {{ y = Neg(x) }}"
    for level in range(depth):
        body = f"t = local.F{level}(x)  y = local.F{level}(t)" if calls == 2 else f"y = local.F{level}(x)"
        text += f" {HEADER} F{level + 1} (x) => (y) {{ {body} }}"
    return text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"(float[1] x) => (y) {{ y = local.F(x) }} {HEADER} F (x) => (y) {{ y = local.F(x) }}", "'F' is recursive"),
        (chain(101, 1), "past the limit of 100"),
        (chain(40, 2), "past the limit of 1,000,000 inlined nodes"),
        (f"(float[1] x) => (y) {{ y = local.F(x, x) }} {HEADER} F (x) => (y) {{ y = Neg(x) }}", "more inputs"),
        (
            """(float[1] x) => (y) { y = local.F(x) }
            <domain: "local", opset_import: ["" : 11]> F (x) => (y) { y = Softmax(x) }""",
            "define Softmax differently",
        ),
    ],
    ids=["recursion", "depth", "size", "arguments", "opset"],
)
def test_refusals(text, message):
    with pytest.raises(GraphweldError, match=message):
        prepared(parse(text))
