"""What is known inside and after If, Loop, Scan and SequenceMap."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from graphweld.graph.inference.facts import Call, Fact, common_shape
from graphweld.operators.axes import normalize_axis
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim, is_nonnegative

if TYPE_CHECKING:
    from graphweld.graph.inference import Inference

# A body is visited again each time a carried shape turns out to change, which is exponential in the depth of loops.
_DEEPEST_GUESS = 4

Results = list[tuple[Fact, PartialShape | None]]


def visit_bodies(inference: "Inference", call: Call, bodies: Mapping[str, ir.Graph]) -> Results:
    """Return, for each output, a fact that has its type, and its shape."""
    match call.op.type:
        case "If":
            return _if(inference, bodies["then_branch"], bodies["else_branch"])
        case "Loop":
            return _loop(inference, call, bodies["body"])
        case "Scan":
            return _scan(inference, call, bodies["body"])
        case "SequenceMap":
            elements = [Fact(call.fact(index).dtype) for index in range(len(call.inputs))]
            results = inference.visit_graph(bodies["body"], elements)
            kinds = [ir.SequenceType(ir.TensorType(fact.dtype)) if fact.dtype else None for fact in results]
            return [(Fact.of_type(kind), None) for kind in kinds]
    raise LookupError(call.op.type)


def _if(inference: "Inference", *branches: ir.Graph) -> Results:
    pairs = zip(*(inference.visit_graph(branch, []) for branch in branches), strict=True)
    return [(_wider_type(first, second), common_shape(first.shape, second.shape)) for first, second in pairs]


def _wider_type(first: Fact, second: Fact) -> Fact:
    return second if first.dtype is None or isinstance(second.container, ir.OptionalType) else first


def _loop(inference: "Inference", call: Call, body: ir.Graph) -> Results:
    initial = [call.fact(index) for index in range(2, len(call.inputs))]
    # A body gets the counter and the condition as it declares them: as scalars, or as vectors of one element.
    counter, condition = ((1,) * len(value.shape or ()) for value in body.inputs[:2])
    controls = [Fact(ir.DataType.INT64, counter), Fact(ir.DataType.BOOL, condition)]
    carried, stacked = _iterate(inference, body, controls, initial, [])
    return carried + [(fact, _stacked_shape(fact, None, 0)) for fact in stacked]


def _scan(inference: "Inference", call: Call, body: ir.Graph) -> Results:
    facts = [call.fact(index) for index in range(len(call.inputs))]
    if call.attribute("batched"):
        # Every operand has a batch axis as well, and only the types are followed.
        return [(fact, None) for fact in inference.visit_graph(body, [Fact(fact.dtype) for fact in facts[1:]])]
    count = len(facts) - call.attribute("num_scan_inputs")
    slices, length = [], None
    for fact, axis in zip(facts[count:], call.attribute("scan_input_axes") or [0] * len(facts), strict=False):
        dims = None if fact.shape is None else list(fact.shape)
        if dims is not None:
            length = dims.pop(axis)
        slices.append(Fact(fact.dtype, None if dims is None else tuple(dims)))
    results, stacked = _iterate(inference, body, [], facts[:count], slices)
    for fact, axis in zip(stacked, call.attribute("scan_output_axes") or [0] * len(stacked), strict=True):
        results.append((fact, _stacked_shape(fact, length, axis)))
    return results


def _stacked_shape(row: Fact, trips: Dim | None, axis: int) -> PartialShape | None:
    """After no trips, a row's free sizes come out as zero. `restore_row_sizes` mends that with a Reshape."""
    if row.shape is None:
        return None
    runs = trips is not None and is_nonnegative(trips - 1)
    shape = [dim if runs or isinstance(dim, int) else None for dim in row.shape]
    shape.insert(normalize_axis(axis, len(shape) + 1), trips)
    return shape


def _iterate(
    inference: "Inference", body: ir.Graph, before: list[Fact], initial: Sequence[Fact], after: list[Fact]
) -> tuple[Results, list[Fact]]:
    """Guess that the carried values keep their shapes, and weaken the guess until the body bears it out."""
    guess = inference.depth < _DEEPEST_GUESS
    shapes: list[PartialShape | None] = [fact.shape if guess else None for fact in initial]
    formals = body.inputs[len(before) : len(before) + len(initial)]
    while True:
        carried = [
            replace(fact, shape=inference.complete(formal, shape), content=None)
            for fact, formal, shape in zip(initial, formals, shapes, strict=True)
        ]
        # A Loop's body returns its condition first.
        results = inference.visit_graph(body, [*before, *carried, *after])[1 if before else 0 :]
        finals = results[: len(initial)]
        weaker = [common_shape(shape, fact.shape) for shape, fact in zip(shapes, finals, strict=True)]
        if weaker == shapes:
            types = [final if final.dtype else first for first, final in zip(initial, finals, strict=True)]
            return list(zip(types, shapes, strict=True)), results[len(initial) :]
        shapes = weaker
