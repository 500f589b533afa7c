"""Describes a model's inputs, outputs and metadata in ONNX Runtime's words."""

from dataclasses import dataclass
from typing import NamedTuple

from graphweld.drop_in.values import type_name
from graphweld.runtime.program import Port
from graphweld.runtime.session import Session

_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model that has none


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description(NamedTuple):
    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata


def describe(session: Session) -> Description:
    fields = dict(session._metadata)
    fields["custom_metadata_map"] = dict(fields["custom_metadata_map"])
    if fields["version"] is None:
        fields["version"] = _NO_VERSION
    return Description(
        [_node_arg(port) for port in session.inputs if not _has_default(port)],
        [_node_arg(port) for port in session.inputs if _has_default(port)],
        [_node_arg(port) for port in session.outputs],
        ModelMetadata(**fields),
    )


def _has_default(port: Port) -> bool:
    return port.optional and "optional" not in port.containers


def _node_arg(port: Port) -> NodeArg:
    kind = f"tensor({type_name(port.dtype)})"
    openings = {"sequence": "seq(", "optional": "optional(", "map": f"map({type_name(port.key_dtype)},"}
    for container in reversed(port.containers):
        kind = f"{openings[container]}{kind})"
    return NodeArg(port.name, kind, [] if "sequence" in port.containers else list(port.shape or ()))
