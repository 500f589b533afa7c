"""Reads a pool or a reduction, alone or between conversions from and to 8 bits."""

import itertools
from collections.abc import Collection

import numpy as np

from graphweld.kernels.formulas.builder import EIGHT_BITS, FLOAT, FormulaBuilder
from graphweld.kernels.formulas.formula import Formula
from graphweld.kernels.formulas.translate import translate
from graphweld.kernels.kernel import Declined, NotApplicable, input_at, operators_of, require_float32, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.tensors import Tensor

_SQUARING = ("ReduceL2", "ReduceSumSquare")


class Pooled:
    def __init__(self, node: Node, op_types: Collection[str]) -> None:
        operators = operators_of(node)
        self._before = operators[:1] if operators[0].op.type == "DequantizeLinear" else []
        self._after = operators[-1:] if operators[-1].op.type == "QuantizeLinear" else []
        anchors = operators[len(self._before) : len(operators) - len(self._after)]
        if len(anchors) != 1 or anchors[0].op.type not in op_types or anchors[0].op.domain not in ("", "ai.onnx"):
            raise NotApplicable(
                f"{', '.join(item.op.type for item in anchors) or 'nothing'} is not one of {', '.join(op_types)}"
            )
        self.anchor, self.op = anchors[0], anchors[0].op
        self.data, self.output = required(input_at(operators[0], 0)), required(operators[-1].outputs[0])
        if any(value not in (None, self.output) for value in node.outputs):
            raise Declined(f"{node.name} has more than one output")
        if any(input_at(reader, 0) is not item.outputs[0] for item, reader in itertools.pairwise(operators)):
            raise Declined("the group is not a chain")
        for value in (value for item in self._before + self._after for value in item.inputs[1:] if value):
            if value.constant is None or value.constant.size != 1:
                raise Declined(f"{value.name} is not one constant number")
        self.dtype, self.is_converted = self.data.dtype or FLOAT, len(operators) > 1
        self._scale = 1.0
        self.zero_point: Tensor | None = None
        if self.is_converted and self.op.type in _SQUARING:
            raise Declined(f"{self.anchor.name} squares what it reads")
        if self._before:
            self._read_coding(self._before[0])
        elif self.op.type != "MaxPool" or self.is_converted or self.dtype not in EIGHT_BITS:
            require_float32(self.data)

    def _read_coding(self, node: Node) -> None:
        scale, zero = required(input_at(node, 1)), input_at(node, 2)
        require_float32(scale, node.outputs[0])
        self._scale = float(_number(scale))
        if self.dtype not in EIGHT_BITS or (zero and zero.dtype != self.dtype) or not self._scale > 0:
            raise Declined(f"{self.data.name} is not stored in 8 bits with a positive scale")
        self.zero_point = Tensor.of_constant(np.array([_number(zero) if zero else 0], self.dtype))

    def epilogue(self) -> Formula:
        """Turns what was pooled from the stored values, less their zero point, into the output."""
        builder = FormulaBuilder()
        source = builder.add("source")
        return self._finish(
            builder, builder.add("Mul", source, builder.scalar(self._scale)) if self._before else source
        )

    def along_rows(self, reduction: str, is_mean: bool) -> Formula:
        """The whole group, for data whose rows are what is to be reduced."""
        builder = FormulaBuilder()
        translate(builder, self._before)
        data = builder.read(self.anchor.inputs[0], FLOAT)
        total = builder.add(reduction, builder.add("Mul", data, data) if self.op.type in _SQUARING else data)
        return self._finish(builder, builder.add("Div", total, builder.add("columns")) if is_mean else total)

    def _finish(self, builder: FormulaBuilder, result: int) -> Formula:
        builder.define(self.anchor.outputs[0], builder.add("Sqrt", result) if self.op.type == "ReduceL2" else result)
        translate(builder, self._after)
        return builder.finish([self.output])


def _number(value: Value) -> float:
    assert value.constant is not None
    return float(value.constant.item())
