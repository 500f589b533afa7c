"""Layer normalization, as one operator or spelled out."""

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import is_scaling
from graphweld.backends.cpu.rows import Rows
from graphweld.rules import is_op, only_reader


class LayerNorm(Rows):
    """Groups a layer norm with its scale, its shift and the residual sum before it."""

    name = "layer_norm"
    seeds = frozenset({"LayerNormalization", "ReduceMean", "ReduceSum"})

    def starts_at(self, node: ir.Node) -> bool:
        """Every spelling subtracts the mean from the row, however it goes on to find the variance."""
        if node.op_type == "LayerNormalization":
            return True
        row, mean = node.inputs[0], node.outputs[0]
        if node.op_type == "ReduceSum":
            division = only_reader(mean)
            if division is None or not is_scaling(division):
                return False
            mean = division.outputs[0]
        return any(is_op(reader, "Sub") and tuple(reader.inputs) == (row, mean) for reader in mean.consumers())
