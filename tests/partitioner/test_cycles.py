"""The ways in which MXNet's partitioner closed a cycle, or took quadratic time to avoid one."""

import pytest

import graphweld as gw
from tests.partitioner.support import Named, checked, groups_of, reasons, rule, vectors


@pytest.fixture(params=["selector", "predicate"])
def taking(request):
    if request.param == "selector":
        return lambda names: rule(lambda: Named(names.split()))
    return lambda names: rule(lambda: lambda node: node.name in names.split())


def test_a_detour_behind_many_doubled_edges_is_found(taking):
    doubles = " ".join(f"t{index + 1} = Add(t{index}, t{index})" for index in range(40))
    model = vectors(f"a = Sin(x) p = Cos(a) t0 = Neg(x) {doubles} j = Add(p, t40) y = Add(a, j)")
    assert groups_of(checked(model, taking("a y"))) == ["a", "y"]


def test_two_convex_groups_do_not_form_a_cycle_together():
    class SameLetter(gw.Selector):
        def select(self, node):
            return True

        def select_output(self, node, consumer):
            return node.name[0] == consumer.name[0]

    model = vectors("a1 = Sin(x) b1 = Cos(x) a2 = Add(a1, b1) b2 = Mul(b1, a1)", outputs="a2 b2")
    assert groups_of(checked(model, rule(SameLetter))) == ["a1 a2", "b1", "b2"]


def test_a_path_through_a_claimed_node_counts():
    class Upwards(gw.Selector):
        def select(self, node):
            return node.name != "a"

        def select_input(self, node, producer):
            return node.name == "b"

    model = vectors("a = Sin(x) g = Cos(a) b = Add(a, g)", outputs="b")
    assert groups_of(checked(model, rule(Upwards))) == ["b", "g"]


def test_a_path_through_an_earlier_propertys_group_counts(taking):
    model = vectors("a = Sin(x) g = Cos(a) y = Add(a, g)")
    assert groups_of(checked(model, [taking("g"), taking("a y")])) == ["a", "g", "y"]


class Dropping(Named):
    def filter(self, nodes):
        return [node for node in nodes if node.name != "b"]


def test_what_a_filter_keeps_is_split_if_it_would_close_a_cycle():
    model = vectors("a = Sin(x) b = Cos(a) y = Neg(b)")
    assert groups_of(checked(model, rule(lambda: Dropping("aby")))) == ["a", "y"]


def test_what_a_filter_keeps_is_one_group_even_if_it_is_not_connected():
    model = vectors("a = Sin(x) c = Cos(x) b = Add(a, c)", outputs="b")
    assert groups_of(checked(model, rule(lambda: Dropping("abc")))) == ["a c"]


def test_a_captured_value_is_an_edge(taking):
    model = vectors("""
        a = Sin(x)
        flag = Constant<value = bool {1}>()
        branch = If(flag) <
            then_branch = t () => (float[4] u) { u = Neg(a) }, else_branch = e () => (float[4] v) { v = Abs(x) }>
        y = Add(a, branch)""")
    assert groups_of(checked(model, taking("a y"))) == ["a", "y"]
    assert groups_of(checked(model, taking("a branch y"))) == ["a branch y"]


def test_a_cycle_resets_the_selector_and_is_explained():
    class Remembering(Named):
        resets = 0

        def select(self, node):
            self.accepted = [node]
            return node.name == "a"

        def select_output(self, node, consumer):
            if consumer.name in self.names:
                self.accepted.append(consumer)
            return consumer.name in self.names

        def select_input(self, node, producer):
            return False

        def reset(self):
            self.resets += 1
            del self.accepted[1:]

        def filter(self, nodes):
            assert self.resets == 1
            return self.accepted

    model = vectors("a = Sin(x) b = Neg(a) outside = Cos(b) y = Add(b, outside)")
    backend = rule(lambda: Remembering("aby"))
    assert groups_of(checked(model, backend)) == ["a b"]
    assert reasons(model, backend) == ["grouping y with a would make a cycle"]


@pytest.mark.parametrize("side_reads", ["previous", "input"])
def test_a_long_chain_with_side_branches_takes_a_linear_number_of_offers(side_reads):
    def offers(length):
        class Counting(gw.Selector):
            count = 0

            def select(self, node):
                Counting.count += 1
                return node.op_type == "Add"

            def select_input(self, node, other):
                return self.select(other)

            select_output = select_input

        lines = ["v0 = Add(x, x)"]
        for index in range(1, length):
            if index % 50 == 0:
                source = f"v{index - 1}" if side_reads == "previous" else "x"
                lines.append(f"side{index} = Cos({source}) v{index} = Add(v{index - 1}, side{index})")
            else:
                lines.append(f"v{index} = Add(v{index - 1}, x)")
        parted = gw.partition(vectors(" ".join(lines), outputs=f"v{length - 1}"), rule(Counting))
        assert len(parted.functions) == (length // 50 if side_reads == "previous" else 1)
        return Counting.count

    assert offers(2000) < 6 * offers(500)


def test_a_model_with_a_cycle_is_refused():
    with pytest.raises(gw.GraphweldError, match="cycle"):
        gw.partition(vectors("a = Add(x, y) y = Neg(a)"), gw.ByOpName(["Add"]))


def test_a_model_that_is_out_of_order_is_sorted():
    parted = gw.partition(vectors("y = Add(a, b) b = Cos(a) a = Sin(x)"), gw.ByOpName(["Sin", "Add"]))
    assert [node.outputs[0].name for node in parted.graph] == ["a", "b", "y"]
