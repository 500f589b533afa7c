"""Recognizes weights that are stored in fewer bits, and the nodes between them and a product or a Gather."""

import onnx_ir as ir

from graphweld.rules import input_at, is_constant, is_op, producer_of, rank_of

BLOCK_PRODUCTS = ("com.microsoft::MatMulBnb4", "com.microsoft::MatMulNBits")
# Where each operator takes its weights.
WEIGHT_POSITIONS = {"Gather": 0, "Gemm": 1, "MatMul": 1}
_HALVES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
_BYTES = ("INT8", "UINT8")
_SMALLER = ("INT2", "INT4", "UINT2", "UINT4")


def is_block_product(node: ir.Node | None) -> bool:
    return node is not None and f"{node.domain}::{node.op_type}" in BLOCK_PRODUCTS


def weights_of(reader: ir.Node) -> ir.Value | None:
    """The right side of a product, or the table whose rows a Gather takes."""
    if not is_op(reader, *WEIGHT_POSITIONS) or reader.attributes.get_int("axis", 0) not in (0, -2):
        return None
    return input_at(reader, WEIGHT_POSITIONS[reader.op_type])


def unpacking_of(reader: ir.Node) -> list[ir.Node]:
    """In order: a DequantizeLinear or a Cast of a matrix, then at most two of Cast and Transpose. Else empty."""
    steps: list[ir.Node] = []
    value = weights_of(reader)
    while len(steps) < 2 and (step := producer_of(value, "Cast", "Transpose")):
        source = step.inputs[0]
        if source is None or (step.op_type == "Cast" and not _widens(source, step.outputs[0])):
            return []
        steps.insert(0, step)
        value = source
    if (dequantize := producer_of(value, "DequantizeLinear")) and _stays_packed(dequantize):
        return [dequantize, *steps]
    return steps if value is not None and is_constant(value) and value.dtype in _HALVES and rank_of(value) == 2 else []


def is_unpacked_by_readers(value: ir.Value) -> bool:
    """Whether the value is a step of unpacking, which every reader's kernel will do."""
    readers = value.consumers()
    return bool(readers) and all(
        value.producer() in unpacking_of(reader)
        or (is_op(reader, "Cast", "Transpose") and is_unpacked_by_readers(reader.outputs[0]))
        for reader in readers
    )


def _widens(source: ir.Value, result: ir.Value) -> bool:
    return source.dtype in _HALVES and result.dtype == ir.DataType.FLOAT


def _stays_packed(dequantize: ir.Node) -> bool:
    """Bytes without blocks are left to the int8 layers."""
    codes = dequantize.inputs[0]
    if codes is None or codes.dtype is None or rank_of(codes) != 2:
        return False
    types = _SMALLER + _BYTES if dequantize.attributes.get_int("block_size", 0) else _SMALLER
    return codes.dtype.name in types and all(value is None or is_constant(value) for value in dequantize.inputs)
