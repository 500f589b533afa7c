"""How the versions of a standard operator differ. Everything else knows only the current form of each.

`current` reads an old node in that form, and `graph.spelling` writes one. Where the current form cannot say what an
old version did, `current` adds one of the attributes below, which no ONNX schema has.

| attribute | of | meaning |
| --- | --- | --- |
| `flatten` | Softmax and its kin | all the axes from `axis` on count as one |
| `broadcast` | PRelu, as for Add and its kin | operands line up by the rule of operator set 6 |
| `equal_parts` | Split | the last part may not be shorter |
| `numeric_mask` | Dropout | the mask has the type of the input |
| `is_test` | Dropout, BatchNormalization | 0 if the file asks for training by the rule of operator set 6 |
| `never_drops` | Dropout | no input can put it in training mode |
| `scale_per_group` | GroupNormalization | the scale and bias may have an entry for each group |
| `normalize_variance` | MeanVarianceNormalization | 0 if it only subtracts the mean |
| `batched` | Scan, Gemm | the operands have leading batch axes |
"""

import enum
from collections.abc import Callable
from typing import Any

import numpy as np

from graphweld.operators.op import Layout, Op


class Feature(enum.IntEnum):
    """What a new node may need and no older spelling can give, and the operator set that brought it."""

    BROADCASTING = 7
    SLICE_INPUTS = 10  # steps, and bounds that are not constant
    FLOAT_EQUALITY = 11
    RUNNING_SUMS = 11
    BYTE_POOLING = 12
    CHANNEL_SCALES = 13
    EMPTY_RESHAPE = 14


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# The operator set in which attributes became inputs, and those attributes in the order of the inputs after the first.
MOVED_TO_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"Reduce{kind}": (18, ("axes",)) for kind in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, ("axes",))),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "TopK": (10, ("k",)),
    "Upsample": (9, ("scales",)),
}
SCALAR_ATTRIBUTES = ("min", "max", "value")
_POSITIONS = range(5)  # Slice has the most inputs

_LARGEST = float(np.finfo(np.float32).max)
_TYPE_NAMES = ("FLOAT", "UINT8", "INT8", "UINT16", "INT16", "INT32", "INT64", "STRING", "BOOL", "FLOAT16", "DOUBLE")
_TYPE_NUMBERS = {name: number for number, name in enumerate((*_TYPE_NAMES, "UINT32", "UINT64"), 1)}
# "simple" rounds down where an axis grows, and up where it shrinks.
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}


def _upsample_scales(op: Op) -> dict[str, Any]:
    return {"scales": (1.0, 1.0, op.attributes.get("height_scale", 1.0), op.attributes.get("width_scale", 1.0))}


def _softmax_axes(op: Op) -> dict[str, Any]:
    axis = op.attributes.get("axis", 1)
    return {"axis": axis, "flatten": int(axis != -1)}


def _defaults(**defaults: Any) -> Callable[[Op], dict[str, Any]]:
    return lambda op: {name: op.attributes.get(name, default) for name, default in defaults.items()}


# For each operator: the operator set in which it changed, and the attributes that a node from before then is read with.
_BEFORE: dict[str, dict[int, Callable[[Op], dict[str, Any]]]] = {
    **{op_type: {13: _softmax_axes} for op_type in ("Hardmax", "LogSoftmax", "Softmax")},
    "BatchNormalization": {7: _defaults(is_test=0), 14: lambda op: {"training_mode": int(op.output_count > 1)}},
    "Cast": {6: lambda op: {"to": _TYPE_NUMBERS.get(op.attributes.get("to", ""), op.attributes.get("to", 0))}},
    "Clip": {11: _defaults(min=-_LARGEST, max=_LARGEST)},
    "Concat": {4: _defaults(axis=1)},
    "DFT": {20: _defaults(axis=1)},
    "Dropout": {7: _defaults(is_test=0), 10: _defaults(numeric_mask=1), 12: _defaults(never_drops=1)},
    "GroupNormalization": {21: _defaults(scale_per_group=1)},
    "HammingWindow": {29: _defaults(alpha=25 / 46, beta=21 / 46)},
    "MeanVarianceNormalization": {9: lambda op: {"axes": (0, 1, 2, 3)} if op.attributes.get("across_channels") else {}},
    "Pad": {2: lambda op: {"pads": op.attributes.get("paddings", ())}},
    "PRelu": {7: _defaults(broadcast=1)},
    "Resize": {11: lambda op: _OLD_RESIZE},
    "RoiAlign": {16: lambda op: {"coordinate_transformation_mode": "output_half_pixel"}},
    "Scan": {9: _defaults(batched=1)},
    "Split": {18: _defaults(equal_parts=1)},
    "Upsample": {7: _upsample_scales, 1 << 31: lambda op: _OLD_RESIZE},
}
_CHANGED = frozenset({*MOVED_TO_INPUTS, *_BEFORE, "Gemm"})


def current(op: Op) -> Op:
    """The operator as written, in its current form. `Op.arrange` does the same for its inputs."""
    if op.type not in _CHANGED or op.domain not in ("", "ai.onnx"):
        return op
    attributes = dict(op.attributes)
    for since, changes in _BEFORE.get(op.type, {}).items():
        if op.opset < since:
            attributes.update(changes(op))
    if op.type == "Gemm" and op.opset >= 29:
        attributes["batched"] = 1

    # Converters leave these attributes on newer nodes too, and they mean the same there.
    _, names = MOVED_TO_INPUTS.get(op.type, (0, ()))
    moved = {at: _as_input(name, attributes.pop(name)) for at, name in enumerate(names, 1) if name in attributes}
    layout: Layout | None = tuple(map(moved.get, _POSITIONS, _POSITIONS)) if moved else None
    if op.type == "Upsample" or (op.type == "Resize" and op.opset < 11):
        layout = (0, None, moved.get(1, 1))
    return Op(op.type, op.opset, attributes, op.output_count, op.domain, layout)


def _as_input(name: str, attribute: Any) -> np.ndarray:
    try:
        if name in SCALAR_ATTRIBUTES:
            return np.array(attribute, np.float32).reshape(())
        return np.array(attribute, np.float32 if name == "scales" else np.int64, ndmin=1)
    except (TypeError, ValueError):
        raise ValueError(f"its attribute {name!r} cannot be {attribute!r}") from None
