"""Runs the dense layers and norms of a padded batch on its real tokens only.

    Gather(rows) -> MatMul -> Gather(back) -> attention -> Gather(rows) -> MatMul -> Add -> LayerNormalization -> ...

The rows to keep are found on each run, from the very bias that attention adds, so any spelling of the mask will do.
"""

from typing import Any

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operand
from graphweld.backends.cpu.common.rules import QuietChain
from graphweld.backends.cpu.common.stored import is_block_product
from graphweld.backends.cpu.skipping.packing import Packer
from graphweld.backends.cpu.skipping.proof import Proof, UnprovenError
from graphweld.backends.cpu.skipping.tokens import Tokens
from graphweld.rules import (
    SHAPE_READERS,
    AdjustProperty,
    Chain,
    Editor,
    Feature,
    Step,
    Subgraph,
    UnknownError,
    allows,
    is_op,
    rank_of,
    read_switch,
    refresh,
    values_read,
)


class SkipPadding(AdjustProperty):
    """Packs the real tokens of a padded batch, where no output can see the others or the option allows it.

    The change is to the whole graph, and is reported at the first Softmax that a mask reaches.
    """

    name = "skip_padding"
    inference_only = True

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._may_blank_outputs = read_switch(options, self.name, default=False)
        self._masked = _first_masked_softmax(model.graph)

    def post_partition(self, model: ir.Model) -> None:
        self._masked = None

    def create_selector(self) -> Chain:
        return QuietChain(Step("Softmax", where=lambda node: self._masked is not None and node is self._masked[0]))

    def adjust(self, subgraph: Subgraph) -> None:
        assert self._masked is not None
        model = subgraph.model
        if not allows(subgraph.nodes[0], Feature.RUNNING_SUMS):  # to number the kept rows
            return self.decline(f"it needs opset {Feature.RUNNING_SUMS:d} or later")
        editor = Editor(model)
        editor.sweep([])
        softmax, mask = self._masked
        build = editor.after(softmax)
        try:
            self._pack(Tokens(editor, build.shape(mask)[0], build.shape(operand(softmax, 0))[-1]))
        except UnprovenError as error:
            return self.decline(str(error))
        except UnknownError as error:
            self.decline(str(error))
        refresh(model)

    def _pack(self, tokens: Tokens) -> None:
        graph, proof = tokens.editor.model.graph, Proof(tokens)
        for node in graph:
            proof.visit(node)
        if not proof.packed or not proof.maskings:
            raise UnprovenError("no dense layer has one row for each token of the mask")
        exposed = {
            position: self._token_axis(proof, value)
            for position, value in enumerate(graph.outputs)
            if value in proof.wrong
        }
        packer = Packer(proof)
        packer.pack_layers()
        for position, axis in exposed.items():
            packer.blank(graph.outputs[position], axis)

    def _token_axis(self, proof: Proof, output: ir.Value) -> int:
        tokens, (place, *others) = proof.tokens, proof.wrong[output]
        shape = tokens.shape(output)
        apart = proof.batches[output].axis == 0 and (shape[0], shape[place.axis]) == (tokens.batch, tokens.length)
        if others or place.axis == 0 or not apart:
            raise UnprovenError(f"the output {output.name} holds padded positions")
        if not self._may_blank_outputs:
            raise UnprovenError(f"the output {output.name} holds padded positions; the option skip_padding zeroes them")
        return place.axis


def _first_masked_softmax(graph: ir.Graph) -> tuple[ir.Node, ir.Value] | None:
    """Find a Softmax and an input that reaches its scores other than through a product, and could be their mask."""
    reached = {value: value for value in graph.inputs if _could_be_mask(value)}
    for node in graph if reached else ():
        masks = [reached[value] for value in values_read(node) if value in reached]
        if not masks or is_block_product(node) or is_op(node, "Conv", "Gemm", "MatMul", *SHAPE_READERS):
            continue
        if is_op(node, "Softmax") and (rank_of(operand(node, 0)) or 0) > 2:
            return node, masks[0]
        reached.update(dict.fromkeys(node.outputs, masks[0]))
    return None


def _could_be_mask(value: ir.Value) -> bool:
    """It may hold flags, tokens or lengths. If it holds floats, it has one for each token and no more."""
    if not rank_of(value) or value.shape is None or value.dtype is None:
        return False
    return not value.dtype.is_floating_point() or all(size == 1 for size in value.shape[1:-1])
