"""If, Loop, Scan and SequenceMap.

A body is called with its own inputs and then every value that the node captures.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.threads.cancelling import check_not_cancelled
from graphweld.runtime.host import Run, failure, unknown_operator
from graphweld.runtime.regions.loops import NativeLoop

Bodies = Mapping[str, Run]
# The first trip often gives the state its shape. If the second changes it too, the loop stays in Python.
_NATIVE_ATTEMPTS = 2


def operand_count(node: Node) -> int:
    """Return how many of the node's inputs come before its captured values."""
    if node.op.domain not in ("", "ai.onnx") or node.op.type not in _BINDERS:
        raise unknown_operator(node)
    for name in ("then_branch", "else_branch") if node.op.type == "If" else ("body",):
        if name not in node.graphs:
            raise failure(node, f"it lacks the attribute {name!r}")
    if node.op.type == "If":
        return 1
    has_lengths = node.op.attributes.get("batched", 0)
    return len(node.graphs["body"].inputs) + has_lengths


def bind_control_flow(node: Node, bodies: Bodies, native: NativeLoop | None = None) -> Run:
    try:
        implementation = _BINDERS[node.op.type](node, bodies, *[native] if native else ())
    except (ValueError, TypeError) as error:
        raise failure(node, error) from error

    def run(arrays: list[Any]) -> Sequence[Any]:
        try:
            return implementation(arrays)
        except GraphweldError:  # it names a node of the body
            raise
        except Exception as error:
            raise failure(node, error) from error

    return run


def _bind_if(node: Node, bodies: Bodies) -> Run:
    for name, branch in node.graphs.items():
        if branch.inputs or len(branch.outputs) != len(node.outputs):
            raise ValueError(f"its {name} must have no inputs and {len(node.outputs)} outputs")
    then_branch, else_branch = bodies["then_branch"], bodies["else_branch"]

    def run(arrays: list[Any]) -> Sequence[Any]:
        return (then_branch if _scalar(arrays[0], "condition") else else_branch)(arrays[1:])

    return run


def _bind_loop(node: Node, bodies: Bodies, native: NativeLoop | None = None) -> Run:
    graph, body = node.graphs["body"], bodies["body"]
    carried = len(graph.inputs) - 2
    if carried < 0 or len(graph.outputs) <= max(carried, len(node.outputs)):
        raise ValueError("the inputs and outputs of its body do not match its own")
    scanned = graph.outputs[1 + carried :]
    # Some exporters declare the counter and the condition as vectors of one element.
    counter_rank, condition_rank = (len(value.shape or ()) for value in graph.inputs[:2])

    def run(arrays: list[Any]) -> Sequence[Any]:
        limit, given = arrays[:2]
        state, captured = arrays[2 : 2 + carried], arrays[2 + carried :]
        going = True if given is None else bool(_scalar(given, "condition"))
        rows: list[list[np.ndarray]] = [[] for _ in scanned]
        end = None if limit is None else _scalar(limit, "trip count")
        for index in itertools.count() if end is None else range(end):
            if not going:
                break
            check_not_cancelled()
            counter = np.array(index, np.int64, ndmin=counter_rank)
            operands = [counter, np.array(True, ndmin=condition_rank), *state, *captured]
            if native and index < _NATIVE_ATTEMPTS and (rest := native.run(operands, (), index, end)):
                return [*rest[0], *map(_continued, rows, rest[1])]
            results = body(operands)
            going = bool(_scalar(results[0], "condition"))
            state = list(results[1 : 1 + carried])
            for row, result in zip(rows, results[1 + carried :], strict=True):
                row.append(result)
        return [*state, *(_stack(row, value) for row, value in zip(rows, scanned, strict=True))]

    return run


def _bind_scan(node: Node, bodies: Bodies, native: NativeLoop | None = None) -> Run:
    graph, body, attributes = node.graphs["body"], bodies["body"], node.op.attributes
    operands, sliced = len(graph.inputs), attributes.get("num_scan_inputs", 0)
    carried = operands - sliced
    if sliced < 1 or carried < 0 or len(graph.outputs) < max(carried, len(node.outputs)):
        raise ValueError("the inputs and outputs of its body do not match its own and num_scan_inputs")
    scanned = graph.outputs[carried:]
    input_axes = attributes.get("scan_input_axes") or (0,) * sliced
    input_directions = attributes.get("scan_input_directions") or attributes.get("directions") or (0,) * sliced
    output_axes = attributes.get("scan_output_axes") or (0,) * len(scanned)
    output_directions = attributes.get("scan_output_directions") or (0,) * len(scanned)

    def run(arrays: list[Any]) -> Sequence[Any]:
        state, captured = arrays[:carried], arrays[operands:]
        sequences = [
            np.moveaxis(array, axis, 0)[:: -1 if backwards else 1]
            for array, axis, backwards in zip(arrays[carried:operands], input_axes, input_directions, strict=True)
        ]
        lengths = [len(sequence) for sequence in sequences]
        if len(set(lengths)) > 1:
            raise ValueError(f"its scan inputs have different lengths: {lengths}")
        rows: list[list[np.ndarray]] = [[] for _ in scanned]
        for index in range(lengths[0]):
            given = [*state, *(sequence[index, ...] for sequence in sequences), *captured]
            if native and index < _NATIVE_ATTEMPTS and (rest := native.run(given, sequences, index, lengths[0])):
                state, stacks = rest[0], list(map(_continued, rows, rest[1]))
                break
            results = body(given)
            state = list(results[:carried])
            for row, result in zip(rows, results[carried:], strict=True):
                row.append(result)
        else:
            stacks = list(map(_stack, rows, scanned))
        stacked = [
            np.moveaxis(stack[::-1] if backwards else stack, 0, axis)
            for stack, axis, backwards in zip(stacks, output_axes, output_directions, strict=True)
        ]
        return [*state, *stacked]

    return _over_batch(run, carried, operands) if node.op.attributes.get("batched") else run


def _over_batch(scan: Run, carried: int, operands: int) -> Run:
    """In opset 8, every operand of Scan has a batch axis, and each item of the batch has a length of its own."""

    def run(arrays: list[Any]) -> Sequence[Any]:
        lengths, *rest = arrays
        batch, longest = rest[carried].shape[:2]
        items = []
        for item in range(batch):
            length = longest if lengths is None else int(lengths[item])
            if not 0 <= length <= longest:
                raise ValueError(f"the sequence length {length} is outside [0, {longest}]")
            state = [array[item, ...] for array in rest[:carried]]
            items.append(scan([*state, *(array[item, :length] for array in rest[carried:operands]), *rest[operands:]]))
        columns = list(zip(*items, strict=True))
        return [*map(np.stack, columns[:carried]), *(_stack_padded(rows, longest) for rows in columns[carried:])]

    return run


def _stack_padded(items: Sequence[np.ndarray], length: int) -> np.ndarray:
    # An item of no trips does not know the shape of a row.
    fullest = max(items, key=len)
    result = np.zeros((len(items), length, *fullest.shape[1:]), fullest.dtype)
    for place, item in zip(result, items, strict=True):
        if len(item):
            place[: len(item)] = item
    return result


def _bind_sequence_map(node: Node, bodies: Bodies) -> Run:
    graph, body = node.graphs["body"], bodies["body"]
    operands = len(graph.inputs)
    if len(graph.outputs) < len(node.outputs):
        raise ValueError("its body has fewer outputs than it has")

    def run(arrays: list[Any]) -> Sequence[Any]:
        length = len(arrays[0])
        columns = [item if isinstance(item, list) else [item] * length for item in arrays[:operands]]
        if any(len(column) != length for column in columns):
            raise ValueError("its input sequences have different lengths")
        results = [body([*items, *arrays[operands:]]) for items in zip(*columns, strict=True)]
        return [[result[index] for result in results] for index in range(len(graph.outputs))]

    return run


def _scalar(array: np.ndarray, role: str) -> Any:
    if array.size != 1:
        raise ValueError(f"its {role} must be one element, but has the shape {array.shape}")
    return array.item()


def _continued(rows: Sequence[np.ndarray], stack: np.ndarray) -> np.ndarray:
    return np.concatenate([np.stack(rows), stack]) if rows else stack


def _stack(rows: Sequence[np.ndarray], value: Value) -> np.ndarray:
    if rows:
        return np.stack(rows)
    # The body never ran, so only what it declares says what a row would have been.
    shape = [axis if isinstance(axis, int) else 0 for axis in value.shape or ()]
    return np.empty((0, *shape), np.float32 if value.dtype is None else value.dtype)


_BINDERS: dict[str, Callable[..., Run]] = {
    "If": _bind_if,
    "Loop": _bind_loop,
    "Scan": _bind_scan,
    "SequenceMap": _bind_sequence_map,
}
