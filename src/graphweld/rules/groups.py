"""Looks inside a group."""

from typing import NamedTuple

import onnx_ir as ir

from graphweld.graph.inlining import inline_call
from graphweld.graph.isolating import isolate, placeholders
from graphweld.graph.prepare import prepare


class OpenGroup(NamedTuple):
    """`inputs` and `outputs` are the values of `model` that stand for those of the call, by position."""

    model: ir.Model
    inputs: list[ir.Value | None]
    outputs: list[ir.Value | None]


def open_group(model: ir.Model, call: ir.Node) -> OpenGroup:
    """Copy what a group computes into a model of its own, in plain operators, with its weights and annotations.

    An output that nothing reads gives None.
    """
    inputs = placeholders(call)
    alone = isolate(call, inputs)
    # The loop also comes to the nodes that it inserts, and so to nested groups.
    for node in alone.graph:
        if (function := model.functions.get(node.op_identifier())) is not None:
            inline_call(node, function)
    # This keeps each weight the value that it is.
    prepare(alone, training=True)
    results = {value.name: value for value in alone.graph.outputs}
    return OpenGroup(alone, inputs, [results.get(value.name) for value in call.outputs])
