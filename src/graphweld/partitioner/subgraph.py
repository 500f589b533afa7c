"""What a property is shown of one match."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph import groups
from graphweld.graph.copying import copy_type
from graphweld.partitioner.edges import inputs_of, why_visible
from graphweld.partitioner.selectors import Selector


class Outline(NamedTuple):
    """A call that has been made but not yet placed, and the boundary that its function will have."""

    call: ir.Node
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]


class Subgraph:
    """`nodes` are in topological order. `inputs` come in order of first use, and `outputs` in order of making.

    Before outlining, a property may reorder both lists, repeat an input, add one that only its kernel needs, and add
    an inner value to the outputs. What it puts in `attributes` goes on the call node and reaches its kernel.
    """

    def __init__(self, nodes: list[ir.Node], selector: Selector, model: ir.Model, options: Mapping[str, Any]) -> None:
        self.nodes = list(nodes)
        self.selector = selector
        self.model = model
        self.options = options
        self.attributes: dict[str, Any] = {}

        members = set(nodes)
        made = [value for node in nodes for value in node.outputs if value.name]
        inner = set(made)
        self.inputs = list({value: None for node in nodes for value in inputs_of(node) if value not in inner})
        self.outputs = [value for value in made if why_visible(value, members)]
        if not self.outputs:
            # Nothing reads this group, but runtimes refuse a function that has no output.
            self.outputs = [value for value in nodes[-1].outputs if value.name]

        self._members = tuple(nodes)
        self._needed_inputs = tuple(self.inputs)
        self._needed_outputs = tuple(self.outputs)
        self._outlines: list[Outline] = []

    def _outline(self, owner: str, kind: str, row_wise: bool) -> ir.Node:
        """Make the call node. The graph changes only if `create_node` returns it."""
        self._check_boundary()
        attributes = [to_attribute(name, value) for name, value in self.attributes.items()]
        call = ir.Node(
            groups.DOMAIN,
            "",
            self.inputs,
            attributes,
            outputs=[twin_of(value) for value in self.outputs],
            version=groups.DOMAIN_VERSION,
            metadata_props={groups.KIND_KEY: kind, groups.PROPERTY_KEY: owner},
        )
        if row_wise:
            call.metadata_props[groups.ROW_WISE_KEY] = "1"
        self._outlines.append(Outline(call, tuple(self.inputs), tuple(self.outputs)))
        return call

    def _check_boundary(self) -> None:
        members = set(self._members)
        if set(self.nodes) != members:
            raise GraphweldError("subgraph.nodes cannot be changed; drop nodes in the selector's filter")
        for label, needed, given in (
            ("inputs", self._needed_inputs, set(self.inputs)),
            ("outputs", self._needed_outputs, set(self.outputs)),
        ):
            for value in needed:
                if value not in given:
                    raise GraphweldError(f"{value.name!r} is missing from subgraph.{label}")
        for value in self.inputs:
            if value.producer() in members:
                raise GraphweldError(f"{value.name!r} is made inside the subgraph, so it cannot be an input")
        for value in self.outputs:
            if value.producer() not in members:
                raise GraphweldError(f"{value.name!r} is not made inside the subgraph, so it cannot be an output")
        if len(set(self.outputs)) < len(self.outputs):
            raise GraphweldError("subgraph.outputs lists a value twice")


def twin_of(value: ir.Value) -> ir.Value:
    """Return a new value with the same name and type, for the other side of a function's boundary."""
    return ir.Value(
        name=value.name,
        type=copy_type(value.type),
        shape=None if value.shape is None else value.shape.copy(),
        doc_string=value.doc_string,
        metadata_props=dict(value.metadata_props) or None,
    )


def to_attribute(name: str, value: Any) -> ir.Attr:
    """Convert a value so that it reads back the same before and after a save. ONNX floats have 32 bits."""
    if isinstance(value, ir.Attr):
        return ir.Attr(name, value.type, value.value)
    if isinstance(value, np.ndarray):
        return ir.AttrTensor(name, ir.tensor(value))
    is_list = isinstance(value, list | tuple)
    items = list(value) if is_list else [value]
    if all(isinstance(item, int | np.integer | np.bool_) for item in items):
        return ir.AttrInt64s(name, [int(item) for item in items]) if is_list else ir.AttrInt64(name, int(value))
    if all(isinstance(item, int | float | np.integer | np.floating) for item in items):
        floats = np.array(items, np.float32).tolist()
        return ir.AttrFloat32s(name, floats) if is_list else ir.AttrFloat32(name, floats[0])
    if all(isinstance(item, str) for item in items):
        return ir.AttrStrings(name, items) if is_list else ir.AttrString(name, value)
    raise GraphweldError(f"attribute {name!r} must be a number, a string, a list of either or an array, not {value!r}")
