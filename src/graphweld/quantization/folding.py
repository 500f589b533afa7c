"""Brings the float model into the form that is calibrated: plain operators, with batch norms in the weights."""

from collections.abc import Collection

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import PRODUCTS
from graphweld.backends.cpu.dense_reshape import DenseReshape
from graphweld.backends.cpu.fold_batchnorm import FoldBatchNorm
from graphweld.backends.cpu.fold_pad import FoldPad
from graphweld.backends.cpu.identity import RemoveIdentity
from graphweld.errors import GraphweldError
from graphweld.graph import groups
from graphweld.graph.copying import copy_model
from graphweld.graph.opsets import obstacle_to_raising, update_opset
from graphweld.graph.prepare import prepare
from graphweld.graph.queries import is_op
from graphweld.partitioner import apply_backend
from graphweld.runtime.interface import bind_defaults


def simplify(original: ir.Model, fed: Collection[str]) -> ir.Model:
    """Return a copy in which groups are opened, and weights are constants unless they are `fed`."""
    model = copy_model(original)
    for function in model.functions.values():
        function.metadata_props.pop(groups.KIND_KEY, None)  # now an ordinary function, which `prepare` inlines
    if any(_is_weight_among_inputs(value) and value.name not in fed for value in model.graph.inputs):
        bind_defaults(model, fed)  # an exporter that lists one initializer as an input lists them all
    prepare(model)
    if (obstacle := obstacle_to_raising(model)) is not None:
        raise GraphweldError(f"cannot quantize this model: {obstacle}")
    update_opset(model)
    return model


def _is_weight_among_inputs(value: ir.Value) -> bool:
    return value.is_initializer() and any(is_op(node, *PRODUCTS, "Transpose") for node in value.consumers())


def fold(model: ir.Model) -> None:
    """Run those of the CPU backend's rewrites that change a layer's weights or what it reads."""
    apply_backend(model, [RemoveIdentity(), FoldPad(), FoldBatchNorm(), DenseReshape()])


def restore_interface(model: ir.Model, original: ir.Model) -> None:
    """Declare the inputs and outputs as the original does, and drop what inference noted on the rest."""
    declared = {value.name: value for value in (*original.graph.outputs, *original.graph.inputs)}
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    for value in (*model.graph.inputs, *model.graph.outputs):
        before = declared[value.name]
        if before.shape is not None:
            value.shape = before.shape.copy()
        if before.is_graph_input() and before.is_initializer() and not value.is_initializer():
            value.const_value = before.const_value
            model.graph.register_initializer(value)
