"""Translates element-wise and row-wise ONNX operators to instructions."""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from graphweld.kernels.formulas.builder import EIGHT_BITS, FLAG, FLOAT, Builder
from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.formulas.levels import split_reciprocal
from graphweld.kernels.kernel import Declined, input_at, required
from graphweld.kernels.nodes import Node, Value
from graphweld.operators import bind

Rule = Callable[[Builder, Node], int]
RULES: dict[str, Rule] = {}

_UNARY = """
Abs Ceil Cos Erf Exp Floor HardSwish Log Mish Neg Reciprocal Relu Round Sigmoid Sign Sin Softplus Softsign Sqrt Tanh
"""
_DEFAULTS: dict[str, dict[str, float]] = {
    **{name: {} for name in _UNARY.split()},
    "Celu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
    "Swish": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
}
# Numbers of ONNX's element types.
_CAST_TARGETS = {1: FLOAT, 9: FLAG}
_QUANTIZED_TYPES = {2: np.dtype(np.uint8), 3: np.dtype(np.int8)}
_LONGEST_FORMULA = 256


def translate(builder: Builder, nodes: Iterable[Node]) -> None:
    for node in nodes:
        op = node.op
        if op.domain not in ("", "ai.onnx") or op.type not in RULES:
            raise Declined(f"{node.name} ({op.type}) is not an element-wise or row-wise operator")
        if any(value is not None for value in node.outputs[1:]):
            raise Declined(f"{node.name} has more than one output")
        if op.opset < 7 and op.attributes.get("broadcast"):
            raise Declined(f"{node.name} broadcasts by the rules before opset 7")
        if not _fold(builder, node):
            builder.define(node.outputs[0], RULES[op.type](builder, node))
    if len(builder.instructions) > _LONGEST_FORMULA:
        raise Declined(f"the group has more than {_LONGEST_FORMULA} operations")


def _fold(builder: Builder, node: Node) -> bool:
    arrays = [builder.constant_of(value) for value in node.inputs]
    if any(array is None and value is not None for array, value in zip(arrays, node.inputs, strict=True)):
        return False
    implementation = bind(node.op)
    if implementation is not None:
        with np.errstate(all="ignore"):
            builder.folded[required(node.outputs[0])] = implementation(*arrays)[0]
    return implementation is not None


def _rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _inputs(builder: Builder, node: Node, count: int, dtype: np.dtype = FLOAT) -> list[int]:
    if len(node.inputs) != count:
        raise Declined(f"{node.name} has {len(node.inputs)} inputs")
    return [builder.read(value, dtype) for value in node.inputs]


def _first(builder: Builder, node: Node) -> int:
    return builder.read(input_at(node, 0), FLOAT)


def _rank(value: Value | None) -> int:
    shape = required(value).shape
    if shape is None:
        raise Declined(f"the rank of {required(value).name} is unknown")
    return len(shape)


@_rule(*_DEFAULTS)
def _activation(builder: Builder, node: Node) -> int:
    settings = [node.op.attributes.get(name, default) for name, default in _DEFAULTS[node.op.type].items()]
    return builder.add(node.op.type, *_inputs(builder, node, 1), *map(builder.scalar, settings))


@_rule("Add", "Mul", "Sub", "PRelu")
def _arithmetic(builder: Builder, node: Node) -> int:
    if node.op.type == "PRelu" and node.op.opset < 7:
        raise Declined(f"{node.name} broadcasts by the rules before opset 7")
    return builder.add("LeakyRelu" if node.op.type == "PRelu" else node.op.type, *_inputs(builder, node, 2))


@_rule("Div")
def _divide(builder: Builder, node: Node) -> int:
    dividend, divisor = _inputs(builder, node, 2)
    instructions = builder.instructions
    if instructions[divisor].op == "Sqrt" and divisor in Expression(tuple(instructions), ()).per_row():
        return builder.add("Mul", dividend, builder.add("Reciprocal", divisor))  # a spelled-out norm
    return builder.add("Div", dividend, divisor)


@_rule("Max", "Mean", "Min", "Sum")
def _variadic(builder: Builder, node: Node) -> int:
    op = node.op.type if node.op.type in ("Max", "Min") else "Add"
    result = functools.reduce(functools.partial(builder.add, op), _inputs(builder, node, len(node.inputs) or 1))
    return builder.add("Div", result, builder.scalar(len(node.inputs))) if node.op.type == "Mean" else result


@_rule("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
def _compare(builder: Builder, node: Node) -> int:
    return builder.add(node.op.type, *_inputs(builder, node, 2), dtype=FLAG)


@_rule("And", "Not", "Or", "Xor")
def _logic(builder: Builder, node: Node) -> int:
    return builder.add(node.op.type, *_inputs(builder, node, 1 if node.op.type == "Not" else 2, FLAG), dtype=FLAG)


@_rule("IsInf", "IsNaN")
def _classify(builder: Builder, node: Node) -> int:
    signs = ("detect_negative", "detect_positive") if node.op.type == "IsInf" else ()
    detail = tuple(bool(node.op.attributes.get(sign, 1)) for sign in signs)
    return builder.add(node.op.type, _first(builder, node), detail=detail, dtype=FLAG)


@_rule("Where")
def _where(builder: Builder, node: Node) -> int:
    condition, chosen = builder.read(input_at(node, 0), FLAG), builder.read(input_at(node, 1), FLOAT, FLAG)
    dtype = builder.dtypes[chosen]
    return builder.add("Where", condition, chosen, builder.read(input_at(node, 2), dtype), dtype=dtype)


@_rule("Identity")
def _identity(builder: Builder, node: Node) -> int:
    return builder.read(input_at(node, 0))


@_rule("Cast")
def _cast(builder: Builder, node: Node) -> int:
    x, target = builder.read(input_at(node, 0)), _CAST_TARGETS.get(node.op.attributes.get("to", 0))
    if target is None:
        raise Declined(f"{node.name} casts to a type other than float32 or bool")
    return x if builder.dtypes[x] == target else builder.add("ToBool" if target == FLAG else "ToFloat", x, dtype=target)


@_rule("Gelu")
def _gelu(builder: Builder, node: Node) -> int:
    op = {"none": "Gelu", "tanh": "GeluByTanh"}.get(node.op.attributes.get("approximate", "none"))
    if op is None:
        raise Declined(f"{node.name} asks for an unknown approximation")
    return builder.add(op, _first(builder, node))


@_rule("Clip")
def _clip(builder: Builder, node: Node) -> int:
    x, largest = _first(builder, node), float(np.finfo(np.float32).max)
    for position, name, op, default in ((1, "min", "AtLeast", -largest), (2, "max", "AtMost", largest)):
        bound = input_at(node, position)
        if node.op.opset < 11:
            x = builder.add(op, x, builder.scalar(node.op.attributes.get(name, default)))
        elif (array := builder.constant_of(bound)) is not None and array.size == 1 and not np.isnan(array.item()):
            x = builder.add(op, x, builder.scalar(array.item()))
        elif bound is not None:
            if _rank(bound):
                raise Declined(f"the bound {bound.name} is not a scalar")
            x = builder.add("Max" if name == "min" else "Min", x, builder.read(bound, FLOAT))
    return x


@_rule("Pow")
def _power(builder: Builder, node: Node) -> int:
    x, exponent = _first(builder, node), builder.constant_of(input_at(node, 1))
    if exponent is not None and exponent.size == 1 and (exponent.ndim == 0 or exponent.ndim <= _rank(node.inputs[0])):
        number = float(exponent.item())
        if abs(number) in (0.5, 1, 2, 3, 4, 5, 6):
            return builder.add("PowerOf", x, detail=(number,))
    return builder.add("Pow", x, builder.read(input_at(node, 1), FLOAT))


def _along(array: np.ndarray, axis: int, rank: int) -> np.ndarray:
    if array.ndim != 1 or not -rank <= axis < rank:
        raise Declined("a per-channel constant does not fit its input")
    return array.reshape(-1, *[1] * (rank - 1 - axis % rank))


@_rule("BatchNormalization")
def _batch_norm(builder: Builder, node: Node) -> int:
    arrays = [builder.constant_of(value) for value in node.inputs[1:]]
    if len(arrays) != 4 or any(array is None for array in arrays) or node.op.attributes.get("training_mode"):
        raise Declined(f"the statistics of {node.name} are not constants")
    rank = _rank(node.inputs[0])
    gain, shift, mean, variance = (_along(np.asarray(array, np.float64), 1, rank) for array in arrays)
    with np.errstate(all="ignore"):
        gain = gain / np.sqrt(variance + node.op.attributes.get("epsilon", 1e-5))
    centre, factor, addend = (builder.constant(array.astype(np.float32)) for array in (mean, gain, shift))
    return builder.add("MulAdd", builder.add("Sub", _first(builder, node), centre), factor, addend)


def _quantization_parameter(builder: Builder, node: Node, position: int) -> int:
    value = input_at(node, position)
    array = builder.constant_of(value)
    if node.op.attributes.get("block_size") or (array is None and value is not None and _rank(value)):
        raise Declined(f"{node.name} has parameters per block, or per channel and not constant")
    if array is None:
        return builder.scalar(0) if value is None else builder.read(value)
    if array.size == 1:
        return builder.constant(array.reshape(()))
    return builder.constant(_along(array, node.op.attributes.get("axis", 1), _rank(node.inputs[0])))


@_rule("DequantizeLinear")
def _dequantize(builder: Builder, node: Node) -> int:
    x = builder.read(input_at(node, 0), *EIGHT_BITS, np.dtype(np.int32))
    scale, zero = (_quantization_parameter(builder, node, position) for position in (1, 2))
    if builder.dtypes[scale] != FLOAT or node.op.attributes.get("output_dtype", 0) > 1:
        raise Declined(f"{node.name} does not give float32")
    return builder.add("Mul", x if builder.numbers.get(zero) == 0 else builder.add("Sub", x, zero), scale)


@_rule("QuantizeLinear")
def _quantize(builder: Builder, node: Node) -> int:
    scale, zero = (_quantization_parameter(builder, node, position) for position in (1, 2))
    given = input_at(node, 2) is not None
    dtype = builder.dtypes[zero] if given else _QUANTIZED_TYPES.get(node.op.attributes.get("output_dtype") or 2)
    if dtype is None or dtype not in EIGHT_BITS or builder.dtypes[scale] != FLOAT:
        raise Declined(f"{node.name} does not go from float32 to 8 bits")
    x, limits = _first(builder, node), np.iinfo(dtype)
    op, inputs, _ = builder.instructions[x]
    x = (
        inputs[0]
        if op == "Relu" and builder.numbers.get(zero) == limits.min and builder.numbers.get(scale, 0) > 0
        else x
    )
    if parts := split_reciprocal(builder.numbers.get(scale, 0)):
        quotient = builder.add("Quotient", x, scale, *map(builder.scalar, parts))
    else:
        quotient = builder.add("Div", x, scale)
    return builder.add("Level", quotient, zero, detail=(limits.min, limits.max), dtype=dtype)


def _require_last_axis(node: Node, axis: int) -> None:
    if axis != -1 and axis != _rank(node.inputs[0]) - 1:
        raise Declined(f"{node.name} does not work along the last axis alone")


def _mean(builder: Builder, x: int) -> int:
    return builder.add("Div", builder.add("RowSum", x), builder.add("columns"))


@_rule("LogSoftmax", "Softmax")
def _softmax(builder: Builder, node: Node) -> int:
    _require_last_axis(node, node.op.attributes.get("axis", -1 if node.op.opset >= 13 else 1))
    x = _first(builder, node)
    shifted = builder.add("Sub", x, builder.add("RowPeak", x))
    powers = builder.add("ExpOfNegative", shifted)
    total = builder.add("RowSum", powers)
    if node.op.type == "LogSoftmax":
        return builder.add("Sub", shifted, _log_of_total(builder, shifted, powers, total))
    return builder.add("Mul", powers, builder.add("Reciprocal", total))


def _log_of_total(builder: Builder, shifted: int, powers: int, total: int) -> int:
    """Adds back what the total lost to rounding beside the peak's 1, so that a log-probability near 0 is precise."""
    add, zero = builder.add, builder.scalar(0)
    others = add("RowSum", add("Where", add("Less", shifted, zero, dtype=FLAG), powers, zero))
    lost = add("Sub", others, add("Sub", total, add("Round", add("Sub", total, others))))
    return add("Add", add("Log", total), add("Div", lost, total))


@_rule("LayerNormalization", "RMSNormalization")
def _normalize(builder: Builder, node: Node) -> int:
    _require_last_axis(node, node.op.attributes.get("axis", -1))
    x = _first(builder, node)
    if node.op.type == "LayerNormalization":
        x = builder.add("Sub", x, _mean(builder, x))
    epsilon = builder.scalar(node.op.attributes.get("epsilon", 1e-5))
    deviation = builder.add("Sqrt", builder.add("Add", _mean(builder, builder.add("Mul", x, x)), epsilon))
    normal, gain = builder.add("Mul", x, builder.add("Reciprocal", deviation)), builder.read(input_at(node, 1), FLOAT)
    if input_at(node, 2) is None:
        return builder.add("Mul", normal, gain)
    return builder.add("MulAdd", normal, gain, builder.read(node.inputs[2], FLOAT))


@_rule("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare")
def _reduce(builder: Builder, node: Node) -> int:
    given = builder.constant_of(input_at(node, 1))
    axes = node.op.attributes.get("axes", ()) if given is None else given.ravel().tolist()
    if len(axes) != 1 or not node.op.attributes.get("keepdims", 1):
        raise Declined(f"{node.name} does not reduce the last axis alone and keep it")
    _require_last_axis(node, axes[0])
    x, op = _first(builder, node), node.op.type
    if op in ("ReduceL2", "ReduceSumSquare"):
        total = builder.add("RowSum", builder.add("Mul", x, x))
        return builder.add("Sqrt", total) if op == "ReduceL2" else total
    return _mean(builder, x) if op == "ReduceMean" else builder.add(op.replace("Reduce", "Row"), x)
