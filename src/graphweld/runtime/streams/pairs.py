"""Finds a model's state: the outputs that feed its inputs on the next run."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from graphweld.errors import GraphweldError
from graphweld.kernels.nodes import Node, Value
from graphweld.operators import record_of
from graphweld.operators.record import Writing
from graphweld.runtime.program import Port, Program

# What exporters put in a name to tell the old state from the new.
_TENSES = re.compile(r"past_key_values|past|present|prev(ious)?|updated|new|next|(?<![a-z])(in|out)(put)?(?![a-z])")
_STATE_WORDS = re.compile(r"past|prev|cache|state|hidden|memory|(?<![a-z])[hc](?![a-z])")
_SEQUENCE_WORDS = re.compile(r"past|seq|len|time")


@dataclass(frozen=True)
class Pair:
    """`axis` is where the state has an entry for each token. If `in_place`, an operator adds the entries there."""

    input: Port
    output: Port
    axis: int | None
    in_place: bool
    writing: Writing = Writing.AT_END

    @property
    def is_fixed(self) -> bool:
        """Whether it is a buffer of one size, which fills up."""
        return self.in_place and (self.writing is Writing.WITHIN or not _is_free(self.input, self.axis or 0))

    def first_shape(self, sizes: Mapping[str, int], batch: int) -> tuple[int, ...]:
        """Of the state before any run. `sizes` are those of the axes that the other inputs name."""
        declared = self.input.shape
        if declared is None:
            raise self._unknown("rank")
        later = self.output.shape if len(self.output.shape or ()) == len(declared) else None
        shape: list[int | None] = []
        for axis, (size, other) in enumerate(zip(declared, later or declared, strict=True)):
            if isinstance(size, int):
                shape.append(size)
            elif axis == self.axis and self.is_fixed:
                raise self._unknown("length")
            elif axis == self.axis or _SEQUENCE_WORDS.search(str(size).lower()):
                shape.append(0)
            else:
                shape.append(other if isinstance(other, int) else sizes.get(str(size), sizes.get(str(other))))
        if shape.count(None) > 1:
            raise self._unknown("shape")
        return tuple(batch if size is None else size for size in shape)

    def _unknown(self, what: str) -> GraphweldError:
        return GraphweldError(f"the model does not fix the {what} of {self.input.name!r}, so give it on the first run")


class _Source(NamedTuple):
    """What a value lengthens."""

    value: Value | None
    axis: int
    writing: Writing


def find_pairs(program: Program, named: Mapping[str, str] | None) -> list[Pair]:
    inputs, outputs = ({port.name: port for port in ports} for ports in (program.inputs, program.outputs))
    sources: dict[Value | None, _Source] = {}
    _find_lengthened(program.graph.nodes, sources)
    readers = Counter(program.graph.outputs)
    _count_readers(program.graph.nodes, readers)
    lengthened = {
        (found.value.name, port.name): found
        for port, value in zip(program.outputs, program.graph.outputs, strict=True)
        if (found := sources.get(value)) and found.value is not None and found.value in program.graph.inputs
        # Another reader must not see an entry change.
        if found.writing is Writing.AT_END or readers[found.value] == 1
    }
    if named is None:
        named = _by_name(inputs, outputs)
        for (source, result), (_, axis, writing) in lengthened.items():
            is_cache = writing is not Writing.AT_END or _is_free(inputs[source], axis)
            if source not in named and result not in named.values() and is_cache:
                named[source] = result
        if not named:
            raise GraphweldError("no output of the model seems to feed an input. Name them: state={'input': 'output'}")
    pairs: list[Pair] = []
    for source, result in named.items():
        for name, ports, side in (source, inputs, "input"), (result, outputs, "output"):
            if name not in ports:
                raise GraphweldError(f"state: the model has no {side} {name!r}. Its {side}s are: {', '.join(ports)}")
        if any(pair.output.name == result for pair in pairs):
            raise GraphweldError(f"state: {result!r} can feed only one input")
        if not _are_alike(inputs[source], outputs[result]):
            raise GraphweldError(f"state: {result!r} cannot feed {source!r}, since they differ in type or rank")
        shape = inputs[source].shape or ()
        if (source, result) in lengthened and shape:
            _, along, writing = lengthened[source, result]
            pairs.append(Pair(inputs[source], outputs[result], along % len(shape), True, writing))
        else:
            past = (axis for axis, size in enumerate(shape) if "past" in str(size).lower())
            pairs.append(Pair(inputs[source], outputs[result], next(past, None), False))
    return pairs


def _count_readers(nodes: Iterable[Node], readers: Counter[Value]) -> None:
    for node in nodes:
        record = record_of(node.op)
        if node.body is not None and record.lengthens is None:
            _count_readers(node.body, readers)
        elif node.op.type == "If":
            for branch in node.graphs.values():
                _count_readers(branch.nodes, readers)
                readers.update(branch.outputs)
        elif not record.reads_only_shape:
            readers.update(filter(None, node.inputs))


def _find_lengthened(nodes: Iterable[Node], sources: dict[Value | None, _Source]) -> None:
    """Note each value that is another with entries added, and along which axis."""
    for node in nodes:
        record = record_of(node.op)
        if record.lengthens is not None:
            for source, result, axis in record.lengthens(node.op):
                if source < len(node.inputs) and result < len(node.outputs):
                    sources[node.outputs[result]] = _Source(node.inputs[source], axis, record.writing)
        elif node.body is not None:
            _find_lengthened(node.body, sources)
        elif node.op.type == "Identity" and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        for branch in node.graphs.values() if node.op.type == "If" else ():
            _find_lengthened(branch.nodes, sources)
            results = zip(node.outputs, branch.outputs, strict=True)
            sources.update((outer, sources[inner]) for outer, inner in results if inner in sources)


def _by_name(inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> dict[str, str]:
    stems: dict[str, list[Port]] = {}
    for port in outputs.values():
        stems.setdefault(_stem(port.name), []).append(port)
    named: dict[str, str] = {}
    for name, port in inputs.items():
        stem = _stem(name)
        # As in h0 and hn, or state and stateN.
        found = stems.get(stem) or stems.get(f"{stem.removesuffix('0')}n", [])
        is_state = _STATE_WORDS.search(name.lower()) or any(re.match("new|next|upd", other.name) for other in found)
        if is_state and len(found) == 1 and found[0].name not in named.values() and _are_alike(port, found[0]):
            named[name] = found[0].name
    return named


def _stem(name: str) -> str:
    return re.sub(r"(?<!\d)[\W_]+|[\W_]+(?!\d)", "", _TENSES.sub("", name.lower()))


def _are_alike(first: Port, second: Port) -> bool:
    same_rank = first.shape is None or second.shape is None or len(first.shape) == len(second.shape)
    return same_rank and first.dtype is not None and first.dtype == second.dtype and not first.containers


def _is_free(port: Port, axis: int) -> bool:
    return bool(port.shape) and not isinstance(port.shape[axis], int)  # type: ignore[index]
