"""How the versions of a standard operator differ. Everything else knows only the current form of each."""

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
