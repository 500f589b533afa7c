"""The hooks of a property, what `create_node` may return, and what happens when either goes wrong."""

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common
import pytest

import graphweld as gw
from graphweld.graph.groups import find_group, original_names
from graphweld.partitioner import sharing
from tests.partitioner.support import Named, checked, groups_of, parse, reasons, rule, serialize, vectors

CHAIN = "a = Neg(x) b = Neg(a) y = Sin(b)"


def op_types(model):
    return [node.op_type for node in model.graph]


def on_negations(create_node, **members):
    return rule(lambda: gw.Chain("Neg", "Neg"), create_node, **members)


def constant(array):
    return ir.Value(const_value=ir.tensor(np.array(array, np.float32)))


def test_hooks_run_in_order_once_per_run():
    calls = []

    class Logging(gw.Property):
        recursive = True

        def pre_partition(self, model, options):
            calls.append(dict(options))
            options.clear()

        def create_selector(self):
            return lambda node: node.op_type == "Sin"

        def create_node(self, subgraph):
            calls.append(subgraph.options["level"])

        def post_partition(self, model):
            calls.append("post")

    logging = Logging()
    assert logging.name == "Logging"
    gw.partition(vectors(CHAIN), [logging, logging], level=3)
    assert calls == [{"level": 3}, 3, "post"] * 2


def test_growth_is_breadth_first_with_producers_before_consumers():
    offers = []

    class Watching(gw.Selector):
        def select(self, node):
            return node.name == "c"

        def select_input(self, node, producer):
            offers.append(f"{node.name}<{producer.name}")
            return True

        def select_output(self, node, consumer):
            offers.append(f"{node.name}>{consumer.name}")
            return consumer.name != "y"

        def filter(self, nodes):
            offers.append("".join(node.name for node in nodes))
            return nodes

    gw.partition(vectors("a = Sin(x) b = Cos(x) c = Sub(b, a) d = Neg(c) y = Add(c, d)"), rule(Watching))
    assert offers == ["c<b", "c<a", "c>d", "c>y", "d>y", "abcd"]


def test_shapes_and_types_are_there_to_read_even_on_new_nodes():
    seen = []

    def look(node):
        seen.append((node.op_type, node.outputs[0].dtype, list(map(str, node.outputs[0].shape))))

    def transpose_twice(self, subgraph):
        return ir.node("Transpose", ir.node("Transpose", subgraph.inputs).outputs)

    model = parse("g (float[N,3] x) => (float[N,3] y) { a = Neg(x) b = Neg(a) y = Sin(b) }")
    checked(model, [on_negations(transpose_twice), rule(lambda: look)])
    assert seen[0] == ("Transpose", ir.DataType.FLOAT, ["3", "N"])


def test_a_rejected_group_leaves_no_trace():
    def change_of_heart(self, subgraph):
        gw.Property.create_node(self, subgraph)
        ir.node("Abs", subgraph.nodes[0].outputs)
        return self.decline("not today")

    model = vectors(CHAIN)
    parted = checked(model, on_negations(change_of_heart))
    assert not parted.functions
    assert [len(node.inputs[0].uses()) for node in parted.graph] == [1, 1, 1]
    assert reasons(model, [on_negations(change_of_heart), on_negations(lambda self, subgraph: None)]) == [
        "not today",
        "rejected by create_node",
    ]


def test_existing_values_can_stand_in():
    backend = on_negations(lambda self, subgraph: subgraph.inputs)
    assert op_types(checked(vectors(CHAIN), backend)) == ["Sin"]
    assert op_types(checked(vectors("a = Neg(x) b = Neg(a) c = Neg(b) y = Neg(c)", "y b"), backend)) == ["Identity"] * 2


@pytest.mark.parametrize("outputs", ["y", "b y", "a b"])
@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (lambda subgraph: subgraph.nodes[0].outputs[0], ["Abs"]),
        (lambda subgraph: ir.node("Abs", subgraph.nodes[0].outputs), ["Abs", "Abs"]),
        (lambda subgraph: ir.node("Abs", subgraph.nodes[1].outputs), ["Abs", "Relu", "Abs"]),
    ],
)
def test_members_that_the_replacement_reads_stay(replacement, expected, outputs):
    def create_node(self, subgraph):
        last = replacement(subgraph)
        return [*subgraph.outputs[:-1], last.outputs[0] if isinstance(last, ir.Node) else last]

    parted = checked(vectors("a = Abs(x) b = Relu(a) y = Sin(b)", outputs), rule(lambda: Named("ab"), create_node))
    # Two outputs cannot be one value.
    copy = ["Identity"] if outputs == "a b" and expected == ["Abs"] else []
    assert op_types(parted) == [*expected, *copy, "Sin"]


def test_a_subgraph_can_stand_in_for_itself():
    model = vectors(CHAIN)
    assert op_types(checked(model, on_negations(lambda self, subgraph: subgraph.nodes))) == op_types(model)


def test_new_nodes_and_weights_can_stand_in():
    def fold(self, subgraph):
        first, second = (gw.constant_of(node.inputs[1]) for node in subgraph.nodes)
        return ir.node("Mul", [subgraph.inputs[0], constant(first * second)])

    model = parse("g (float[4] x) => (float[4] y) <float p = {2}, float q = {3}> { a = Mul(x, p) y = Mul(a, q) }")
    parted = checked(model, rule(lambda: gw.Chain("Mul", "Mul"), fold))
    assert [gw.constant_of(value) for value in parted.graph.initializers.values()] == [6]
    assert [original_names(node) for node in parted.graph] == [["a", "y"]]


def test_a_list_of_nodes_can_stand_in_for_several_outputs():
    def swap(self, subgraph):
        return [ir.node("Neg", subgraph.inputs), ir.node("Identity", subgraph.inputs)]

    parted = checked(vectors("a = Neg(x) b = Neg(a)", "a b"), rule(lambda: Named("ab"), swap))
    assert op_types(parted) == ["Neg", "Identity"]


def test_the_boundary_can_be_reordered():
    def reorder(self, subgraph):
        subgraph.inputs.reverse()
        subgraph.outputs.reverse()
        return gw.Property.create_node(self, subgraph)

    parted = checked(vectors("a = Sub(x, z) y = Neg(a)", "a y", "x z"), rule(lambda: Named("ay"), reorder))
    call = parted.graph[0]
    assert [value.name for value in (*call.inputs, *call.outputs)] == ["z", "x", "y", "a"]


def test_a_call_can_be_rewired_on_both_sides():
    def wrap(self, subgraph):
        call = gw.Property.create_node(self, subgraph)
        call.replace_input_with(0, ir.node("Neg", subgraph.inputs).outputs[0])
        return ir.node("Neg", call.outputs)

    parted = checked(vectors("y = Sin(x)"), rule(lambda: gw.Chain("Sin"), wrap))
    assert op_types(parted) == ["Neg", "Rule_group", "Neg"]


def test_attributes_and_kind_survive_a_save(tmp_path):
    attributes = {"tiny": 1e-7, "none": [], "sizes": [1, 2**40], "mode": "fast", "on": True, "table": np.eye(2)}

    def annotate(self, subgraph):
        subgraph.attributes.update(attributes)
        call = gw.Property.create_node(self, subgraph)
        call.attributes.add(ir.AttrInt64("late", 7))
        return call

    gw.save(checked(vectors(CHAIN), on_negations(annotate, kind="mine:3")), tmp_path / "m.onnx")
    loaded = gw.load(tmp_path / "m.onnx")
    group = find_group(loaded, loaded.graph[0])
    assert (group.kind, group.property) == ("mine:3", "Rule")
    np.testing.assert_equal(dict(group.attributes), {**attributes, "tiny": np.float32(1e-7), "late": 7})


def test_replacing_a_group_drops_its_function():
    unwrap = rule(lambda: gw.Chain(gw.Step(kind="Rule:1")), lambda self, subgraph: subgraph.inputs)
    assert not checked(vectors(CHAIN), [on_negations(None), unwrap]).functions


def test_an_adjust_property_edits_the_copy_in_place():
    def adjust(self, subgraph):
        subgraph.nodes[0].attributes["alpha"] = ir.AttrFloat32("alpha", 0.5)

    model = vectors("y = LeakyRelu<alpha = 0.25>(x)")
    parted = gw.partition(model, rule(lambda: gw.Chain("LeakyRelu"), base=gw.AdjustProperty, adjust=adjust))
    assert [each.graph[0].attributes["alpha"].value for each in (model, parted)] == [0.25, 0.5]
    assert not parted.functions


def test_training_skips_what_is_for_inference_only():
    backend = [on_negations(None, inference_only=True), gw.ByOpName(["Sin"])]
    assert groups_of(gw.partition(vectors(CHAIN), backend)) == ["a b", "y"]
    assert groups_of(gw.partition(vectors(CHAIN), backend, training=True)) == ["y"]


def test_whole_graph_passes_stand_in_the_list():
    model = vectors("a = Neg(x) same = Identity(a) b = Neg(same) y = Sin(b)")
    eliminate = ir.passes.common.IdentityEliminationPass()
    for whole_graph_pass in (eliminate, ir.passes.functionalize(eliminate), lambda model: eliminate(model).model):
        assert groups_of(checked(model, [whole_graph_pass, on_negations(None)])) == ["a b"]


def test_equal_groups_share_a_function_only_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(sharing, "MOST_FUNCTIONS", 4)
    slopes = [0.5, 0.25, 0.5, 0.25, 0.5, 0.75]
    lines = [f"r{i} = LeakyRelu<alpha = {slope}>(v{i}) v{i + 1} = Sin(r{i})" for i, slope in enumerate(slopes)]
    assert len(checked(vectors(" ".join(lines), "v6", "v0"), gw.ByOpName(["LeakyRelu"])).functions) == 4


def fail(*_):
    raise KeyError("oops")


@pytest.mark.parametrize("hook", ["select", "select_input", "select_output", "filter"])
def test_an_exception_in_a_selector_names_the_property_and_the_node(hook):
    selector = type("Failing", (Named,), {hook: fail})
    with pytest.raises(gw.GraphweldError, match=rf"property 'Rule' failed in {hook} at nodes? '[ab]' .*oops") as caught:
        gw.partition(vectors(CHAIN), rule(lambda: selector("b")))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (rule(lambda: fail), "'Rule' failed in its predicate at node 'a'"),
        (rule(fail), "'Rule' failed in create_selector"),
        (rule(lambda: Named), "must return a Selector instance"),
        (gw.Property(), "must define create_selector"),
        (on_negations(fail), "'Rule' failed in create_node at nodes 'a' .* 'b'"),
        (on_negations(None, pre_partition=fail), "'Rule' failed in pre_partition"),
        (on_negations(None, post_partition=fail), "'Rule' failed in post_partition"),
        (on_negations(None, base=gw.AdjustProperty, adjust=fail), "'Rule' failed in adjust at nodes 'a'"),
        (fail, "'fail' failed .*oops"),
        (lambda model: "done", "must return a model"),
        (rule(lambda: type("Bad", (Named,), {"filter": lambda _, nodes: list(nodes[0].graph)})("a")), "'b'.*not among"),
    ],
)
def test_faults_are_blamed_on_the_property(backend, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.partition(vectors(CHAIN), backend)


def without_inputs(subgraph):
    subgraph.inputs.clear()
    return gw.Property().create_node(subgraph)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda subgraph: 3, "must return nodes, values or None"),
        (lambda subgraph: [], "0 values for the 1 outputs"),
        (lambda subgraph: ir.node("Max", [*gw.Property().create_node(subgraph).outputs, *subgraph.outputs]), "twice"),
        (lambda subgraph: subgraph.model.graph.remove(subgraph.nodes) or subgraph.inputs, "removed nodes"),
        (lambda subgraph: ir.node("Abs", subgraph.model.graph.outputs), "cycle"),
        (lambda subgraph: ir.node("Abs", [ir.Value(name="ghost")]), "'ghost', which nothing makes"),
        (lambda subgraph: ir.node("Nonsense", subgraph.inputs), "not an operator of opset 18"),
        (lambda subgraph: ir.node("Add", subgraph.inputs), "cannot have 1 inputs"),
        (lambda subgraph: ir.node("Abs", subgraph.inputs, {"axis": 1}), "no attribute 'axis'"),
        (lambda subgraph: ir.node("Cast", subgraph.inputs), "needs the attribute 'to'"),
        (lambda subgraph: ir.node("IsNaN", subgraph.inputs), "of type BOOL"),
        (lambda subgraph: constant([1, 2]), "has shape"),
        (without_inputs, "'x' is missing from subgraph.inputs"),
    ],
)
def test_a_broken_replacement_is_caught_before_the_next_property(replacement, message):
    model = vectors(CHAIN)
    before = serialize(model)
    with pytest.raises(gw.GraphweldError, match=f"property 'Rule'.*{message}"):
        gw.partition(model, [on_negations(lambda self, subgraph: replacement(subgraph)), rule(fail, name="later")])
    assert serialize(model) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.remove(graph[0]), "nothing makes"),
        (lambda graph: graph.remove(graph[2]), "nothing makes the graph output 'y'"),
        (lambda graph: graph[0].replace_input_with(0, graph.outputs[0]), "cycle"),
        (lambda graph: setattr(graph[0].outputs[0], "name", "b"), "the name of another value"),
        (lambda graph: setattr(graph[0], "domain", "nowhere"), "not imported"),
    ],
)
def test_damage_done_in_place_is_caught(damage, message):
    for stage in (
        on_negations(None, base=gw.AdjustProperty, adjust=lambda self, subgraph: damage(subgraph.model.graph)),
        on_negations(None, pre_partition=lambda self, model, options: damage(model.graph)),
        type("Rule", (), {"__call__": lambda self, model: damage(model.graph)})(),
    ):
        with pytest.raises(gw.GraphweldError, match=f"'Rule' left a broken graph: .*{message}"):
            gw.partition(vectors(CHAIN), stage)
