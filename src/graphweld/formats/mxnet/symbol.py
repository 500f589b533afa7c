"""Parses symbol JSON of any MXNet version into one form."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graphweld.errors import GraphweldError
from graphweld.formats.mxnet.attributes import Attributes

_UNVERSIONED = 800  # files carry their version from 0.9 on
_DEEPEST_NESTING = 24
_LOSS_HEADS = frozenset(
    "SoftmaxOutput Softmax LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput SVMOutput".split()  # noqa: SIM905
)


class Entry(NamedTuple):
    """One output of one node."""

    node: int
    output: int


@dataclass
class SymbolNode:
    op: str
    name: str
    attributes: Attributes
    inputs: list[Entry]
    subgraphs: list[Symbol]

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


@dataclass
class Symbol:
    nodes: list[SymbolNode]
    heads: list[Entry]
    numpy_shapes: bool  # whether 0 in a shape is a size, and not a blank

    def live(self) -> dict[int, SymbolNode]:
        """The nodes that the heads depend on, in order, by index."""
        needed = {head.node for head in self.heads}
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(entry.node for entry in self.nodes[index].inputs)
        return {index: self.nodes[index] for index in sorted(needed)}

    def variable_indices(self) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.is_variable]


def read_symbol(path: Path) -> Symbol:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise GraphweldError(f"{path}: cannot read the file: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise GraphweldError(f"{path} is not valid JSON: {error}") from error
    try:
        version = _graph_attribute(document, "mxnet_version", _UNVERSIONED)
        return _parse_graph(document, version, bool(_graph_attribute(document, "is_np_shape", 0)), depth=0)
    except ValueError as error:
        raise GraphweldError(f"{path} is not an MXNet symbol file: {error}") from error


def _field(owner: Any, key: str, kind: type, where: str, default: Any = None) -> Any:
    if not isinstance(owner, dict):
        raise ValueError(f"{where} is not a JSON object")
    found = default if owner.get(key) is None else owner[key]
    if not isinstance(found, kind):
        raise ValueError(f"{where} has no valid {key!r}")
    return found


def _graph_attribute(document: Any, name: str, default: int) -> int:
    match _field(document, "attrs", dict, "the graph", {}).get(name, default):
        case [_, int(number)] | int(number):
            return number
    raise ValueError(f"{name} is not a number")


def _parse_graph(document: Any, version: int, numpy_shapes: bool, depth: int) -> Symbol:
    if depth > _DEEPEST_NESTING:
        raise ValueError(f"subgraphs nest more than {_DEEPEST_NESTING} deep")
    nodes: list[SymbolNode] = []
    places: list[int] = []  # where each of the file's nodes went, since upgrades insert some
    for number, record in enumerate(_field(document, "nodes", list, "the graph")):
        name = _text(_field(record, "name", str, f"node {number}"))
        where = f"node {number} ({name})"
        op = _text(_field(record, "op", str, where))
        inputs = _entries(_field(record, "inputs", list, where, []), places, where)
        texts = {
            key: _text(str(value))
            for section in ("attr", "param", "attrs")
            for key, value in _field(record, section, dict, where, {}).items()
        }
        if op in ("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm") and len(inputs) == 3:
            for statistic in ("moving_mean", "moving_var"):  # left out before 0.9
                inputs.append(Entry(len(nodes), 0))
                nodes.append(SymbolNode("null", f"{name}_{statistic}", Attributes({}), [], []))
        if op in ("argmax", "argmin") and version < 905 and texts.get("axis") == "-1":
            del texts["axis"]
        if op in _LOSS_HEADS:
            del inputs[1:]  # only training reads the label
        bodies = _field(record, "subgraphs", list, where, [])
        subgraphs = [_parse_graph(body, version, numpy_shapes, depth + 1) for body in bodies]
        places.append(len(nodes))
        nodes.append(SymbolNode(op, name, Attributes(texts), inputs, subgraphs))
    heads = _entries(_field(document, "heads", list, "the graph"), places, "the list of heads")
    if not heads:
        raise ValueError("the graph has no outputs")
    return Symbol(nodes, heads, numpy_shapes)


def _text(text: str) -> str:
    """JSON can spell half of a surrogate pair, which ONNX cannot store."""
    return text.encode(errors="replace").decode()


def _entries(references: list[Any], places: list[int], where: str) -> list[Entry]:
    entries = []
    for reference in references:
        match reference:
            case [int(node), int(output), *_] if 0 <= node < len(places) and output >= 0:
                entries.append(Entry(places[node], output))
            case _:
                raise ValueError(f"{where} refers to {str(reference)[:40]}, which is no output of an earlier node")
    return entries
