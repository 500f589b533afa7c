import pytest

import graphweld as gw
from graphweld import Chain, Grow, Operand, Step
from tests.partitioner.support import checked, groups_of, reasons, rule, vectors


def matched(pattern, body, outputs="y"):
    return groups_of(checked(vectors(body, outputs, inputs="x z"), rule(lambda: pattern)))


def missed(pattern, body, outputs="y"):
    return reasons(vectors(body, outputs, inputs="x z"), rule(lambda: pattern))


def is_cheap(node):
    return node.op_type in ("Add", "Mul", "Neg", "Sigmoid")


def test_a_chain_needs_every_step():
    pattern = Chain("Exp", "Neg")
    assert matched(pattern, "a = Exp(x) b = Neg(a) c = Exp(b) y = Abs(c)") == ["a b"]


def test_optional_steps_are_taken_when_they_are_there():
    pattern = Chain(Step("Abs", optional=True), "Exp", Step("Neg", optional=True), Step("Sin", "Cos", optional=True))
    assert matched(pattern, "a = Exp(x) b = Cos(a) c = Abs(b) d = Exp(c) e = Neg(d) y = Sin(e)") == ["a b", "c d e y"]


BRANCH = """flag = Constant<value = bool {1}>() other = If(flag) <
    then_branch = t () => (float[4] u) { u = Abs(a) }, else_branch = e () => (float[4] v) { v = Abs(x) }>"""


@pytest.mark.parametrize(
    ("extra", "outputs", "reason"),
    [
        ("", "y a", "a is also a graph output"),
        ("other = Abs(a)", "y other", "a is also read by other"),
        (BRANCH, "y other", "a is also read by u in a control-flow body"),
    ],
)
@pytest.mark.parametrize("tail", [Step("Neg", optional=True), Grow(is_cheap)])
def test_a_match_stops_at_a_value_that_others_can_see(tail, extra, outputs, reason):
    body = f"a = Exp(x) y = Neg(a) {extra}"
    assert matched(Chain("Exp", tail), body, outputs) == ["a"]
    assert missed(Chain("Exp", tail), body, outputs) == [reason]
    assert matched(Chain("Exp", "Neg"), body, outputs) == []
    assert matched(Chain(Step("Exp", shared=True), "Neg"), body, outputs) == ["a y"]


def test_a_shared_step_never_leaves_half_a_match():
    assert matched(Chain(Step("Exp", shared=True), "Add"), "a = Exp(x) b = Sin(a) y = Add(a, b)") == []


def test_a_step_can_insist_on_a_position():
    pattern = Chain("Exp", Step("Sub", at=0))
    assert matched(pattern, "a = Exp(x) y = Sub(a, z)") == ["a y"]
    assert missed(pattern, "a = Exp(x) y = Sub(z, a)") == ["y does not read a as input 0"]


@pytest.mark.parametrize(
    ("product", "commutative", "expected"),
    [("x, s", False, ["s y"]), ("s, x", False, []), ("s, x", True, ["s y"]), ("z, s", True, [])],
)
def test_a_tree_binds_its_operands(product, commutative, expected):
    gate = Step("Sigmoid", inputs=[Operand("x")])
    pattern = Chain(Step("Mul", inputs=[Operand("x"), gate], commutative=commutative))
    assert matched(pattern, f"s = Sigmoid(x) y = Mul({product})") == expected


def test_an_optional_step_in_a_tree_gives_way_to_its_operand():
    pattern = Chain(Step("Add", inputs=[Step("Neg", optional=True, inputs=["Exp"])]))
    assert matched(pattern, "a = Exp(x) b = Add(a, z) c = Exp(b) d = Neg(c) y = Add(d, z)") == ["a b", "c d y"]


def test_each_match_has_its_own_bindings():
    pattern = Chain(Step("Exp", inputs=[Operand("source")]), Step("Neg", optional=True, name="sign"))
    seen = []

    def create_node(self, subgraph):
        match = subgraph.selector
        seen.append((match["source"].name, match["sign"] and match["sign"].name))
        with pytest.raises(gw.GraphweldError, match="typo"):
            match["typo"]

    gw.partition(vectors("a = Exp(x) b = Neg(a) y = Exp(b)"), rule(lambda: pattern, create_node))
    assert seen == [("x", "b"), ("b", None)]


def test_an_operand_follows_the_rewrite_of_the_match_that_made_it():
    def create_node(self, subgraph):
        subgraph.inputs = [subgraph.selector["source"]]
        return gw.Property.create_node(self, subgraph)

    backend = rule(lambda: Chain(Step("Sin", inputs=[Operand("source")])), create_node)
    assert groups_of(checked(vectors("a = Sin(x) y = Sin(a)"), backend)) == ["a", "y"]


def test_a_test_can_give_its_reason_and_a_shorter_match_is_tried():
    body = "a = Exp(x) y = Neg(a)"
    for pattern in (
        Chain("Exp", Step("Neg", optional=True, where=lambda node: "no")),
        Chain("Exp", Step("Neg", optional=True), where=lambda chain: len(chain.nodes) == 1 or "no"),
    ):
        assert (matched(pattern, body), missed(pattern, body)) == (["a"], ["no"])


def test_a_tail_takes_branches_that_meet_again():
    body = "a = Exp(x) s = Sigmoid(a) m = Mul(a, s) n = Add(m, z) y = Abs(n)"
    assert matched(Chain("Exp", Grow(is_cheap)), body) == ["a m n s"]
    assert matched(Chain("Exp", Grow(is_cheap, limit=3)), body) == ["a m s"]
    assert matched(Chain("Exp", Grow(is_cheap), "Abs"), body) == ["a m n s y"]


def test_a_tail_is_cut_back_to_one_result():
    body = "a = Exp(x) b = Neg(a) y = Sigmoid(b) w = Add(b, z)"
    assert matched(Chain("Exp", Grow(is_cheap)), body, "y w") == ["a b"]
    assert matched(Chain("Exp", Grow(is_cheap, shared=True)), body, "y w") == ["a b w y"]


def test_a_shared_tail_gives_up_what_would_close_a_cycle():
    body = "a = Exp(x) b = Neg(a) outside = Abs(b) y = Add(b, outside)"
    assert matched(Chain("Exp", Grow(is_cheap, shared=True)), body) == ["a b"]


def test_a_tail_takes_private_producers_only_if_asked():
    body = "n = Neg(z) a = Exp(x) y = Add(a, n)"
    assert matched(Chain("Exp", Grow(is_cheap)), body) == ["a y"]
    assert matched(Chain("Exp", Grow(is_cheap, upstream=True)), body) == ["a n y"]
    assert matched(Chain("Exp", Grow(is_cheap, upstream=True)), body, "y n") == ["a y"]


def test_two_anchors_do_not_both_take_the_sum():
    assert matched(Chain("Exp", Grow(is_cheap)), "a = Exp(x) b = Exp(z) y = Add(a, b)") == ["a y", "b"]


def test_a_later_property_extends_an_earlier_group():
    first = rule(lambda: Chain("Exp", "Neg"), kind="pair:2")
    model = vectors("a = Exp(x) b = Neg(a) y = Abs(b)")
    assert groups_of(checked(model, [first, rule(lambda: Chain(Step(kind="pair:2"), "Abs"))])) == ["a b y"]
    assert groups_of(checked(model, [first, rule(lambda: Chain(Step(kind="pair:1"), "Abs"))])) == ["a b"]


def test_an_operator_of_another_domain_is_not_mistaken_for_the_standard_one():
    model = vectors("y = other.Exp(x)", imports=', "other": 1')
    assert groups_of(gw.partition(model, rule(lambda: Chain("Exp")))) == []
    assert groups_of(gw.partition(model, rule(lambda: Chain("other::Exp")))) == ["y"]


def test_an_empty_chain_is_refused():
    with pytest.raises(gw.GraphweldError, match="one or more"):
        Chain()
