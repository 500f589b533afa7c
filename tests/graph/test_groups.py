import graphweld as gw
from graphweld.graph import groups
from tests.partitioner.support import parse, vectors


def test_nested_groups_open_in_order():
    model = gw.partition(vectors("a = Sin(x) b = Cos(a) y = Neg(b)"), [gw.ByOpName(["Cos"]), "static_shape"])
    (call,) = model.graph
    assert groups.kind_of(call) == groups.find_group(model, call).kind == "static_shape:1"
    assert [node.name for node in groups.operators_in(model, call)] == ["a", "b", "y"]


def test_a_users_own_function_is_no_group_and_is_never_dropped():
    model = parse(
        """g (float[4] x) => (float[4] y) { y = local.Used(x) }
        <domain: "local", opset_import: ["": 18]> Used (v) => (w) { w = Neg(v) }
        <domain: "local", opset_import: ["": 18]> Unused (v) => (w) { w = Abs(v) }""",
        imports=', "local": 1',
    )
    assert groups.find_group(model, model.graph[0]) is None
    parted = gw.partition(model, gw.ByOpName(["Used"]))
    groups.drop_unused_groups(parted)
    assert len(parted.functions) == 3


def test_a_damaged_list_of_replaced_names_falls_back_to_the_nodes_own():
    (node,) = vectors("y = Sin(x)").graph
    node.metadata_props[groups.REPLACES_KEY] = "[not json"
    assert groups.original_names(node) == ["y"]
