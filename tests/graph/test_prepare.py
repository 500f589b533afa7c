import onnx_ir as ir
import pytest

import graphweld
from graphweld import GraphweldError
from graphweld.graph.dependence import shape_derived
from graphweld.graph.prepare import prepare
from tests.graph.support import assert_close, operators, parse, prepared
from tests.peer import run_peer
from tests.small_models import normal


def test_nodes_are_sorted_and_named():
    result = prepared(parse("(float[2] x) => (y) { y = Exp(b)  b = Neg(a)  a = Neg(x) }"))
    assert [(node.name, node.outputs[0].name) for node in result.graph] == [("Neg", "a"), ("Neg_1", "b"), ("Exp", "y")]


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Add(x, a)  a = Neg(y)", "has a cycle through node"), ("y = Add(x, lost)", "reads 'lost', which nothing")],
)
def test_broken_wiring_is_refused(body, message):
    with pytest.raises(GraphweldError, match=message):
        prepare(parse(f"(float[2] x) => (y) {{ {body} }}"))


def test_deep_nesting_is_refused_before_any_recursion():
    model = parse("(bool c) => (y) { y = Identity(c) }")
    graph = model.graph
    for _ in range(2000):
        body = ir.Graph([], [], nodes=[])
        graph.append(ir.Node("", "If", model.graph.inputs, [ir.AttrGraph("then_branch", body)]))
        graph = body
    with pytest.raises(GraphweldError, match="past the limit of 30"):
        prepare(model)


def test_a_dead_branch_lets_go_of_what_it_captured():
    model = parse(
        """(bool c, float[2] x) => (y) { y = Relu(x)  m = Mul(x, w)
            dead = If(c) <then_branch = t () => (p) { p = Neg(m) }, else_branch = e () => (q) { q = Exp(m) }> }""",
        w=normal(2),
    )
    result = prepared(model)
    assert (operators(result), dict(result.graph.initializers)) == ({"Relu": 1}, {})


def test_groups_survive():
    model = parse("(float[n,4] x) => (float[n,4] y) { m = MatMul(x, w)  y = Relu(m) }", w=normal(4, 4))
    parted = graphweld.partition(model, [graphweld.ByOpName(["MatMul", "Relu"])])
    result = prepared(parted)
    assert operators(result) == operators(parted)
    assert_close(run_peer(result, {"x": normal(3, 4)}), run_peer(model, {"x": normal(3, 4)}))


def test_shape_derived_values():
    model = parse(
        """(float[n] x) => (y) {
            s = Shape(x)  d = Mul(s, two)  zeros = ConstantOfShape(d)  noise = RandomUniformLike(zeros)
            y = Expand(x, d) }""",
        two=[2],
    )
    assert {value.name for value in shape_derived(model.graph)} == {"s", "two", "d", "zeros"}
