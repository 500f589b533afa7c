"""Remembers which groups belong to a property that brings its own kernels."""

import onnx_ir as ir

from graphweld.graph.groups import KIND_KEY, PROPERTY_KEY
from graphweld.partitioner.properties import Property, overrides

# A key in the function's `meta`, which copies keep and files do not.
_OWNER_KEY = "graphweld.kernel_owner"


def attach_kernel(function: ir.Function, owner: Property) -> None:
    if overrides(owner, "create_kernel"):
        function.meta[_OWNER_KEY] = owner


def attach_to_saved_groups(model: ir.Model, owner: Property) -> None:
    """Give the property back the groups that it made before the model was saved."""
    if overrides(owner, "create_kernel"):
        for function in model.functions.values():
            metadata = function.metadata_props
            if (metadata.get(PROPERTY_KEY), metadata.get(KIND_KEY)) == (owner.name, owner.kind):
                function.meta.setdefault(_OWNER_KEY, owner)


def has_plugin(model: ir.Model, node: ir.Node) -> bool:
    """Whether the node's property offers kernels."""
    function = model.functions.get(node.op_identifier())
    return function is not None and _OWNER_KEY in function.meta


def kernel_owner(function: ir.Function) -> Property | None:
    """The property whose `create_kernel` is to be asked for this group."""
    return function.meta.get(_OWNER_KEY)
