"""Records the weights that a partition for inference folded, merged or copied, since their gradients would be wrong."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from graphweld.errors import GraphweldError

_KEY = "graphweld.rewritten_weights:1"


@contextlib.contextmanager
def noting_rewritten_weights(model: ir.Model) -> Iterator[None]:
    """Mark each float initializer that other operators read after the block than before it."""
    before, rewritten = _reads(model), rewritten_weights(model)
    yield
    after = _reads(model)
    rewritten.update(name for name in before.keys() & after.keys() if before[name] != after[name])
    if rewritten:
        model.metadata_props[_KEY] = json.dumps(sorted(rewritten))


def rewritten_weights(model: ir.Model) -> set[str]:
    try:
        return set(map(str, json.loads(model.metadata_props.get(_KEY, "[]"))))
    except (TypeError, ValueError) as error:
        raise GraphweldError(f"the model's metadata {_KEY!r} is not a list of names") from error


def _reads(model: ir.Model) -> dict[str, Counter[str]]:
    """The types of the operators that read each weight, looking into functions."""
    inside: dict[ir.Value, Counter[str]] = {}

    def readers(value: ir.Value) -> Counter[str]:
        if value not in inside:
            inside[value] = Counter()
            found = inside[value]
            for node, index in value.uses():
                function = model.functions.get(node.op_identifier())
                if function is not None and index < len(function.inputs):
                    found.update(readers(function.inputs[index]))
                else:
                    found[node.op_type] += 1
        return inside[value]

    return {
        name: readers(value)
        for name, value in model.graph.initializers.items()
        if value.const_value is not None and value.const_value.dtype.is_floating_point()
    }
