"""Drops repeated constants before a model is deserialized. They are often half of its nodes."""

import onnx

from graphweld.formats.onnx.structure import nested_bodies

_LARGEST = 256  # bytes


def merge_constants(graph: onnx.GraphProto) -> list[str]:
    """Let the readers of a small Constant node read the first that equals it. Return the names that went.

    The nodes must be in order.
    """
    first_of: dict[bytes, str] = {}
    replacements: dict[str, str] = {}
    dropped = []
    # A body may define a name again, so what bodies mention is left alone.
    kept = {value.name for value in graph.output}
    for body in list(nested_bodies(graph))[1:]:
        kept.update(name for node in body.node for name in (*node.input, *node.output))
        kept.update(value.name for value in (*body.input, *body.output, *body.initializer))  # type: ignore[union-attr]
    for index, node in enumerate(graph.node):
        if node.op_type != "Constant":
            for position, name in enumerate(node.input):
                if name in replacements:
                    node.input[position] = replacements[name]
        elif not (node.domain or node.input) and len(node.output) == len(node.attribute) == 1:
            (name,), (attribute,) = node.output, node.attribute
            if name and name not in kept and attribute.ByteSize() <= _LARGEST:
                first = first_of.setdefault(attribute.SerializeToString(), name)
                if first != name:
                    replacements[name] = first
                    dropped.append(index)
    for index in reversed(dropped):
        del graph.node[index]
    return list(replacements)
