"""The gradient of Resize."""

from typing import Any

from graphweld.autodiff.rules import NoGradient, Step, rule, same_size
from graphweld.operators.axes import normalize_axes
from graphweld.operators.terms import Term


def _is_given(term: Term | None) -> bool:
    return term is not None and not (isinstance(count := term.size(0), int) and count == 0)


@rule("Resize")
def _resize(step: Step) -> list[Term]:
    """Resize is linear on each axis. Resizing an identity matrix gives that axis's matrix, in every mode."""
    x, y, gradient = step.first()
    attributes = dict(step.op.attributes)
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoGradient("tf_crop_and_resize has no gradient")
    if attributes.pop("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoGradient("only the keep_aspect_ratio_policy 'stretch' has a gradient")
    scales = None if _is_given(step.input(3)) else step.inputs[2]
    for position, axis in enumerate(normalize_axes(attributes.pop("axes", None) or range(x.rank), x.rank)):
        if _is_unchanged(x, y, axis, scales, position):
            continue
        size = x.size(axis)
        count = x.like([size]).reshape([])
        numbers = count.like(0).apply("Range", count, 1)
        identity = numbers.reshape([1, 1, size, 1]).equals(numbers).cast(x.dtype)
        controls: list[Any] = [None, [1, 1, size, y.size(axis)]]
        if scales is not None:
            ones = scales.full(1, [3])
            controls = [ones.apply("Concat", scales.apply("Gather", [position]), axis=0)]
        matrix = identity.apply("Resize", None, *controls, **attributes).apply("Squeeze", [0, 1])
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        gradient = (gradient.transpose(*order) @ matrix.transpose(1, 0)).transpose(*order)
    return [gradient]


def _is_unchanged(x: Term, y: Term, axis: int, scales: Term | None, position: int) -> bool:
    if scales is not None:
        return scales.constant is not None and scales.constant[position] == 1
    return (
        x.value.shape is not None and y.value.shape is not None and same_size(x.value.shape[axis], y.value.shape[axis])
    )
