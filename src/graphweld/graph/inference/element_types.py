"""The element types of the outputs of the operators that have a shape rule."""

import onnx_ir as ir

from graphweld.graph.inference.facts import Call

_Type = ir.DataType
_BOOL, _FLOAT, _INT32, _INT64 = _Type.BOOL, _Type.FLOAT, _Type.INT32, _Type.INT64

# For each output, a type or the position of the input whose type it has. The last entry serves any further outputs.
_SOURCES: dict[str, tuple[ir.DataType | int, ...]] = {
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"), (_BOOL,)),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"), (_INT64,)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), (_INT32,)),
    **dict.fromkeys(("MaxPool", "TopK"), (0, _INT64)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (7,)),
    **dict.fromkeys(("CastLike", "RMSNormalization", "Where"), (1,)),
    "BatchNormalization": (0, 3),
    "DynamicQuantizeLinear": (_Type.UINT8, _FLOAT, _Type.UINT8),
}


def element_types(call: Call) -> list[ir.DataType | None]:
    sources = _sources(call)
    chosen = [sources[min(index, len(sources) - 1)] for index in range(call.op.output_count)]
    return [source if isinstance(source, ir.DataType) else call.fact(source).dtype for source in chosen]


def _sources(call: Call) -> tuple[ir.DataType | int, ...]:
    stated = call.attribute("output_dtype", 0)
    match call.op.type:
        case "Cast":
            return (_Type(call.attribute("to")),)
        case "ConstantOfShape":
            value = call.attribute("value")
            return (_FLOAT if value is None else _Type.from_numpy(value.dtype),)
        case "Dropout":
            return (0, _BOOL) if call.op.opset >= 10 else (0,)
        case "LayerNormalization":
            return (0, _Type(call.attribute("stash_type", 1)))
        case "QuantizeLinear":
            return (2 if call.has(2) else _Type(stated or _Type.UINT8),)
        case "DequantizeLinear":
            return (_Type(stated) if stated else 1,)
    return _SOURCES.get(call.op.type, (0,))
