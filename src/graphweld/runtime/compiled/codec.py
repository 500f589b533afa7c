"""A Program as JSON. Only the release that wrote one reads it, so this form may change freely."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from graphweld.kernels.nodes import Graph, Node, Value
from graphweld.operators.dtypes import dtype_named
from graphweld.operators.op import Op
from graphweld.runtime.compiled.arrays import ArrayReader, ArrayWriter
from graphweld.runtime.program import Port, Program

# A longer list of numbers or strings is stored as an array. A forest's have a million entries.
_LONGEST_LIST = 1000


def encode_program(program: Program, writer: ArrayWriter) -> bytes:
    encoder = _Encoder(writer)
    graph = encoder.graph(program.graph)
    values = [
        [*_encode_typed(value), None if value.constant is None else writer.add_array(value.constant)]
        for value in encoder.numbers
    ]
    ports = [list(map(_encode_port, side)) for side in (program.inputs, program.outputs)]
    fields = [values, graph, ports, program.unused, program.origins, program.metadata, program.branch_inputs]
    fields.append(program.pruned_axes)
    return json.dumps(fields, separators=(",", ":")).encode()


def decode_program(data: bytes, reader: ArrayReader) -> Program:
    values, graph, ports, unused, origins, metadata, branch_inputs, pruned_axes = json.loads(data)
    table = [Value(*_decode_typed(*row[:3]), None if row[3] is None else reader.array(row[3])) for row in values]
    inputs, outputs = (tuple(map(_decode_port, side)) for side in ports)
    decoded = _Decoder(reader, table).graph(graph)
    return Program(decoded, inputs, outputs, tuple(unused), origins, metadata, branch_inputs, pruned_axes)


def _encode_port(port: Port) -> list[Any]:
    key = None if port.key_dtype is None else port.key_dtype.name
    return [*_encode_typed(port), port.optional, port.containers, port.rank_is_guessed, key]


def _decode_port(row: list[Any]) -> Port:
    optional, containers, guessed, key = row[3:]
    return Port(*_decode_typed(*row[:3]), optional, tuple(containers), guessed, key and dtype_named(key))


def _encode_typed(item: Value | Port) -> list[Any]:
    return [item.name, None if item.dtype is None else item.dtype.name, item.shape]


def _decode_typed(
    name: str, dtype: str | None, shape: list[Any] | None
) -> tuple[str, np.dtype | None, tuple[Any, ...] | None]:
    return name, None if dtype is None else dtype_named(dtype), None if shape is None else tuple(shape)


class _Encoder:
    def __init__(self, writer: ArrayWriter) -> None:
        self._writer = writer
        self.numbers: dict[Value, int] = {}

    def graph(self, graph: Graph) -> list[Any]:
        return [self._values(graph.inputs), self._values(graph.outputs), [self._node(node) for node in graph.nodes]]

    def _node(self, node: Node) -> list[Any]:
        op = node.op
        attributes = {name: self._attribute(value) for name, value in op.attributes.items()}
        return [
            node.name,
            [op.type, op.opset, attributes, op.output_count, op.domain],
            self._values(node.inputs),
            self._values(node.outputs),
            node.kind,
            node.property,
            None if node.body is None else [self._node(inner) for inner in node.body],
            {name: self.graph(graph) for name, graph in node.graphs.items()},
        ]

    def _values(self, values: tuple[Value | None, ...]) -> list[int | None]:
        return [None if value is None else self.numbers.setdefault(value, len(self.numbers)) for value in values]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return {"array": self._writer.add_array(value)}
        if isinstance(value, tuple | list):
            kinds = set(map(type, value)) if len(value) > _LONGEST_LIST else None
            if kinds in ({int}, {float}):
                return {"list": self._writer.add_array(_narrowest(np.array(value)))}
            if kinds == {str}:
                words = {word: number for number, word in enumerate(dict.fromkeys(value))}
                numbers = np.array([words[word] for word in value])
                return {"list": self._writer.add_array(_narrowest(numbers)), "words": list(words)}
            return [self._attribute(item) for item in value]
        value = value.item() if isinstance(value, np.generic) else value
        # What is left is a type, as Optional has, and nothing reads that once the graph is lowered.
        return value if isinstance(value, int | float | str | None) else str(value)


def _narrowest(numbers: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int32)
    return narrow if np.array_equal(narrow, numbers) else numbers


class _LazyAttributes(Mapping[str, Any]):
    """Decodes an attribute when it is read. A kernel that has packed its own form of them reads none."""

    def __init__(self, stored: Mapping[str, Any], decode: Callable[[Any], Any]) -> None:
        self._stored, self._decode = stored, decode
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._decoded:
            self._decoded[name] = self._decode(self._stored[name])
        return self._decoded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


class _Decoder:
    def __init__(self, reader: ArrayReader, values: list[Value]) -> None:
        self._reader = reader
        self._table = values

    def graph(self, row: list[Any]) -> Graph:
        inputs, outputs, nodes = row
        return Graph(self._values(inputs), self._values(outputs), tuple(map(self._node, nodes)))

    def _node(self, row: list[Any]) -> Node:
        name, (op_type, opset, attributes, output_count, domain), inputs, outputs, kind, owner, body, graphs = row
        if any(isinstance(value, dict) and "list" in value for value in attributes.values()):
            attributes = _LazyAttributes(attributes, self._attribute)
        else:
            attributes = {key: self._attribute(value) for key, value in attributes.items()}
        return Node(
            name,
            Op(op_type, opset, attributes, output_count, domain),
            self._values(inputs),
            self._values(outputs),
            kind,
            owner,
            None if body is None else tuple(map(self._node, body)),
            {key: self.graph(graph) for key, graph in graphs.items()},
        )

    def _values(self, numbers: list[int | None]) -> tuple[Any, ...]:
        return tuple(None if number is None else self._table[number] for number in numbers)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, dict) and "list" in value:
            items = self._reader.array(value["list"]).tolist()
            return tuple(map(value["words"].__getitem__, items) if "words" in value else items)
        if isinstance(value, dict):
            return self._reader.array(value["array"])
        return tuple(map(self._attribute, value)) if isinstance(value, list) else value
