"""Which operators have output shapes that depend on more than the shapes of their inputs."""

from graphweld.operators.registry import lookup

# The positions of the controlling inputs, and the operator set from which they are inputs and not attributes.
# Later entries replace earlier ones.
_CONTROLS: dict[str, dict[int, tuple[int, ...]]] = {
    "AffineGrid": {1: (1,)},
    "BlackmanWindow": {1: (0,)},
    "CenterCropPad": {1: (1,)},
    "Col2Im": {1: (1, 2)},
    "Compress": {1: (1,)},
    "ConstantOfShape": {1: (0,)},
    "DFT": {1: (1,), 20: (1, 2)},
    "Expand": {1: (1,)},
    "HammingWindow": {1: (0,)},
    "HannWindow": {1: (0,)},
    "ImageDecoder": {1: (0,)},
    "MaxUnpool": {1: (2,)},
    "MelWeightMatrix": {1: (0, 1)},
    "NonMaxSuppression": {1: (0, 1, 2, 3, 4)},
    "NonZero": {1: (0,)},
    "OneHot": {1: (1,)},
    "Pad": {11: (1,), 18: (1, 3)},
    "Range": {1: (0, 1, 2)},
    "ReduceL1": {18: (1,)},
    "ReduceL2": {18: (1,)},
    "ReduceLogSum": {18: (1,)},
    "ReduceLogSumExp": {18: (1,)},
    "ReduceMax": {18: (1,)},
    "ReduceMean": {18: (1,)},
    "ReduceMin": {18: (1,)},
    "ReduceProd": {18: (1,)},
    "ReduceSum": {13: (1,)},
    "ReduceSumSquare": {18: (1,)},
    "Reshape": {5: (1,)},
    "Resize": {1: (1,), 11: (1, 2, 3)},
    "STFT": {1: (1, 3)},
    "SequenceAt": {1: (1,)},
    "SequenceErase": {1: (1,)},
    "SequenceInsert": {1: (2,)},
    "Slice": {10: (1, 2, 3, 4)},
    "Split": {1: (1,), 2: (), 13: (1,)},
    "SplitToSequence": {1: (1,)},
    "Squeeze": {13: (1,)},
    "StringNormalizer": {1: (0,)},
    "StringSplit": {1: (0,)},
    "Tile": {1: (1, 2), 6: (1,)},
    "TopK": {10: (1,)},
    "Unique": {1: (0,)},
    "Unpack": {1: (1,)},
    "Unsqueeze": {13: (1,)},
    "Upsample": {9: (1,)},
}

_DATA_DEPENDENT = frozenset(
    {
        "Compress",
        "If",
        "ImageDecoder",
        "Loop",
        "NonMaxSuppression",
        "NonZero",
        "Scan",
        "SequenceMap",
        "StringNormalizer",
        "StringSplit",
        "Unique",
    }
)


def controlling_inputs(op_type: str, opset: int, domain: str = "") -> tuple[int, ...]:
    """The positions of the inputs whose values, and not only their shapes, decide the shapes of the outputs.

    A node may omit some of them. Control flow is left to `has_data_dependent_shape`, since a body can read anything.
    """
    positions: tuple[int, ...] = ()
    operator = lookup(op_type, domain)
    for since, listed in ((operator and operator.controls) or _CONTROLS.get(op_type, {})).items():
        if opset >= since:
            positions = listed
    return positions


def has_data_dependent_shape(op_type: str, domain: str = "") -> bool:
    """Whether the only way to learn the shapes of the operator's outputs is to run it."""
    operator = lookup(op_type, domain)
    return op_type in _DATA_DEPENDENT or (operator is not None and operator.data_dependent)
