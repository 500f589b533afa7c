"""Small models in ONNX's text form, and the checks that every partitioned model must pass."""

import numpy as np
import onnx
import onnx_ir as ir

import graphweld as gw
from graphweld.graph.groups import find_group, operators_in
from graphweld.graph.queries import graphs_within
from graphweld.runtime.compiler import optimize
from tests.peer import run_peer


def parse(text, opset=18, ir_version=8, imports=""):
    """Each node is named after its first output."""
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]>'
    model = ir.from_proto(onnx.parser.parse_model(header + text))
    for node in model.graph.all_nodes():
        node.name = node.outputs[0].name
    return model


def vectors(body, outputs="y", inputs="x", **arguments):
    """A model whose inputs and outputs are all float[4]."""
    signature = [", ".join(f"float[4] {name}" for name in names.split()) for names in (inputs, outputs)]
    return parse(f"g ({signature[0]}) => ({signature[1]}) {{ {body} }}", **arguments)


def rule(create_selector, create_node=None, base=gw.Property, **members):
    members["create_selector"] = lambda self: create_selector()
    if create_node is not None:
        members["create_node"] = create_node
    return type("Rule", (base,), members)()


class Named(gw.Selector):
    """Grows both ways over the named nodes, as a stateful selector and not by the sweep."""

    def __init__(self, names):
        self.names = set(names)

    def select(self, node):
        return node.name in self.names

    def select_input(self, node, producer):
        return self.select(producer)

    def select_output(self, node, consumer):
        return self.select(consumer)


def groups_of(model, graph=None):
    """The operators of each outermost group, as sorted strings of names."""
    nodes = [node for inner in graphs_within(graph or model.graph) for node in inner if find_group(model, node)]
    return sorted(" ".join(sorted(inner.name for inner in operators_in(model, node))) for node in nodes)


def feeds_for(model, seed=0):
    random = np.random.default_rng(seed)
    return {
        value.name: np.asarray(
            random.normal(size=[size if isinstance(size, int) else 3 for size in value.shape]), value.dtype.numpy()
        )
        for value in model.graph.inputs
        if not value.is_initializer()
    }


def serialize(model):
    return ir.to_proto(model).SerializeToString()


def assert_same(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, strict=True)


def checked(model, backend, feeds=None, **options):
    """Partition, and check that the result is valid ONNX with the same interface and answers."""
    before = serialize(model)
    parted = gw.partition(model, backend, **options)
    assert serialize(model) == before
    onnx.checker.check_model(serialize(parted), full_check=True)
    assert [value.name for value in parted.graph.outputs] == [value.name for value in model.graph.outputs]
    if model.ir_version >= 4:
        assert [value.name for value in parted.graph.inputs] == [value.name for value in model.graph.inputs]
    feeds = feeds_for(model) if feeds is None else feeds
    assert_same(run_peer(parted, feeds), run_peer(model, feeds))
    return parted


def reasons(model, backend, **arguments):
    return [decision.reason for decision in optimize(model, backend, **arguments)[1] if not decision.taken]
