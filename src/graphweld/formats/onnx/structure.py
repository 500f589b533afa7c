"""Checks the wiring of a model before anything relies on it."""

import graphlib
from collections import ChainMap
from collections.abc import Iterator

import onnx

from graphweld.formats.onnx import Malformed
from graphweld.graph.limits import DEEPEST_CALL, DEEPEST_GRAPH

Body = onnx.GraphProto | onnx.FunctionProto


def check_structure(model: onnx.ModelProto) -> bool:
    """Refuse cycles, undefined or twice-defined values and runaway nesting. Return whether the nodes are in order."""
    if not model.HasField("graph"):
        raise Malformed("cut short, or not an ONNX model: it has no graph")
    if not model.opset_import and model.ir_version >= 3:
        raise Malformed("cut short or damaged: it names no opset")
    checker = _Wiring()
    for body in (model.graph, *model.functions):
        checker.check(body, ChainMap(), 0)
    _check_calls(model)
    return checker.in_order


def bodies_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def declared_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for root in (proto.graph, *proto.functions):
        for body in nested_bodies(root):
            ends = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
            yield from (value.type for value in (*ends, *body.value_info))


def nested_bodies(body: Body) -> Iterator[Body]:
    pending = [body]
    while pending:
        yield (body := pending.pop())
        pending.extend(inner for node in body.node for inner in bodies_of(node))


class _Wiring:
    def __init__(self) -> None:
        self.in_order = True

    def check(self, body: Body, outer: ChainMap[str, int], depth: int) -> list[str]:
        """Return the names that `body` captures from the graphs around it."""
        if depth > DEEPEST_GRAPH:
            raise Malformed(f"its graphs are nested past the limit of {DEEPEST_GRAPH}")
        producers = _producers(body)
        scope = outer.new_child(producers)
        captured = []
        reads = []
        for node in body.node:
            names = [name for name in node.input if name]
            for inner in bodies_of(node):
                names += self.check(inner, scope, depth + 1)
            for name in names:
                if name not in producers:
                    if name not in outer:
                        raise Malformed(f"node {_describe(node)} reads {name}, which nothing produces")
                    captured.append(name)
            reads.append([producers.get(name, -1) for name in names])
        for output in body.output:
            name = output.name if isinstance(output, onnx.ValueInfoProto) else output
            if name not in producers:
                if name not in outer:
                    raise Malformed(f"nothing produces the output {name}")
                captured.append(name)
        if any(max(sources, default=-1) >= position for position, sources in enumerate(reads)):
            self.in_order = False
            try:
                graphlib.TopologicalSorter(dict(enumerate(reads))).prepare()
            except graphlib.CycleError as error:
                cycle = " -> ".join(_describe(body.node[position]) for position in error.args[1][:10])
                raise Malformed(f"the graph has a cycle: {cycle}") from None
        return captured


def _producers(body: Body) -> dict[str, int]:
    """The position of the node that makes each value, or -1 for an input or a weight."""
    if isinstance(body, onnx.FunctionProto):
        groups = [list(body.input)]
    else:
        weights = [*body.initializer, *(sparse.values for sparse in body.sparse_initializer)]
        groups = [[value.name for value in body.input], [tensor.name for tensor in weights]]
    if len(set(groups[0])) < len(groups[0]):
        raise Malformed(f"the input {max(groups[0], key=groups[0].count)} is declared twice")
    producers = {name: -1 for group in groups for name in group}
    if "" in producers:
        raise Malformed("an input or a weight has no name")
    for position, node in enumerate(body.node):
        for name in filter(None, node.output):
            if name in producers:
                raise Malformed(f"node {_describe(node)} writes {name}, which is already defined")
            producers[name] = position
    return producers


def _check_calls(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    calls = {
        key: [
            callee
            for body in nested_bodies(function)
            for node in body.node
            if (callee := (node.domain, node.op_type, node.overload)) in functions
        ]
        for key, function in functions.items()
    }
    depths: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            depths[key] = 1 + max((depths[callee] for callee in calls[key]), default=0)
            if depths[key] > DEEPEST_CALL:
                raise Malformed(f"function {key[1]} nests calls past the limit of {DEEPEST_CALL}")
    except graphlib.CycleError as error:
        raise Malformed(f"function {error.args[1][0][1]} is recursive: its calls form a cycle") from None


def _describe(node: onnx.NodeProto) -> str:
    return f"{node.name or next(iter(node.output), '')} ({node.op_type})"
