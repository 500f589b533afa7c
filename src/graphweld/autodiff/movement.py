"""Gradients of operators that only move, copy or drop elements."""

import onnx_ir as ir

from graphweld.autodiff.rules import NoGradient, Step, rule
from graphweld.operators.axes import integers, normalize_axis
from graphweld.operators.terms import Count, Term


@rule("Flatten", "Reshape", "Squeeze", "Unsqueeze")
def _reshape(step: Step) -> list[Term]:
    x, _, gradient = step.first()
    return [gradient.reshape(x.shape())]


@rule("Transpose")
def _transpose(step: Step) -> list[Term]:
    _, _, gradient = step.first()
    order = step.get("perm")
    return [gradient.apply("Transpose") if order is None else gradient.transpose(*map(order.index, sorted(order)))]


@rule("Concat")
def _concat(step: Step) -> list[Term]:
    _, y, gradient = step.first()
    lengths = y.like([part.size(step.get("axis")) for part in step.inputs])
    return gradient.apply_all("Split", lengths, count=len(step.inputs), axis=step.get("axis"))


@rule("Split")
def _split(step: Step) -> list[Term]:
    first, *rest = (gradient or part.full(0) for part, gradient in zip(step.outputs, step.gradients, strict=True))
    return [first.apply("Concat", *rest, axis=step.get("axis", 0))]


@rule("Trilu", "ReverseSequence")
def _own_adjoint(step: Step) -> list[Term]:
    return [step.first()[2].apply(step.op.type, *step.inputs[1:], **step.op.attributes)]


@rule("SpaceToDepth")
def _space_to_depth(step: Step) -> list[Term]:
    return [step.first()[2].apply("DepthToSpace", **step.op.attributes)]


@rule("DepthToSpace")
def _depth_to_space(step: Step) -> list[Term]:
    x, _, gradient = step.first()
    (batch, channels, height, width), block = x.sizes(), step.get("blocksize")
    blocks = gradient.reshape([batch, channels // (block * block), height, block, width, block])
    order = (0, 3, 5, 1, 2, 4) if step.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return [blocks.transpose(*order).reshape(x.shape())]


def _numbered(x: Term) -> Term:
    """A tensor of the shape of `x` that counts its elements."""
    return x.integers(0).apply("Range", x.apply("Size"), 1).reshape(x.shape())


def added_at(gradient: Term, positions: Term, count: Term) -> Term:
    """A vector of length `count` that sums each element of `gradient` at its flat position."""
    zeros = gradient.full(0, count.reshape([1]))
    return zeros.apply("ScatterElements", positions.reshape([-1]), gradient.reshape([-1]), reduction="add")


@rule("GatherND", "Tile")
def _by_provenance(step: Step) -> list[Term]:
    """Run the operator on the elements' numbers, to learn where each output came from."""
    x, _, gradient = step.first()
    sources = _numbered(x).apply(step.op.type, *step.inputs[1:], **step.op.attributes)
    return [added_at(gradient, sources, x.apply("Size")).reshape(x.shape())]


@rule("Slice")
def _slice(step: Step) -> list[Term | None]:
    x, y, gradient = step.first()
    starts, axes, strides = (step.input(position) for position in (1, 3, 4))
    known = all(part is None or part.constant is not None for part in (starts, axes, strides))
    if not known or x.value.shape is None or (strides is not None and (strides.constant != 1).any()):
        return list(_by_provenance(step))
    before: list[Count] = [0] * x.rank
    for axis, start in zip(range(x.rank) if axes is None else integers(axes.constant), starts.constant, strict=False):
        before[axis] = _clamped(int(start), x.size(axis))
    margins = y.like(before)
    return [gradient.apply("Pad", [margins, x.shape() - y.shape() - margins])]


def _clamped(start: int, size: Count) -> Count:
    if isinstance(size, int):
        return min(start, size) if start >= 0 else max(start + size, 0)
    if start == 0:
        return 0
    return size.where(size < start, start) if start > 0 else (size + start).where(size + start > 0)


@rule("Pad")
def _pad(step: Step) -> list[Term | None]:
    x, _, gradient = step.first()
    pads, fill, axes = step.inputs[1], step.input(2), [step.input(3)] if step.input(3) else []
    if step.get("mode", "constant") != "constant":
        sources = _numbered(x).apply("Pad", pads, None, *axes, **step.op.attributes)
        return [added_at(gradient, sources, x.apply("Size")).reshape(x.shape())]
    inside = gradient.apply("Pad", -pads if pads.constant is None else integers(-pads.constant), None, *axes)
    if fill is None:
        return [inside]
    border = gradient * x.full(0).apply("Pad", pads, 1, *axes)
    return [inside, None, border.apply("ReduceSum", keepdims=0).reshape(fill.shape())]


def _taken_back(gradient: Term, data: Term, indices: Term, axis: int) -> Term:
    """The gradient of taking the slices at `indices` along an axis."""
    axis, sizes = normalize_axis(axis, data.rank), data.sizes()
    count = indices.apply("Size").reshape([1])
    shape = data.like([*sizes[:axis], count, *sizes[axis + 1 :]])
    targets = indices.reshape([count] + [1] * (data.rank - axis - 1)).apply("Expand", shape)
    return data.full(0).apply("ScatterElements", targets, gradient.reshape(shape), axis=axis, reduction="add")


@rule("Gather")
def _gather(step: Step) -> list[Term]:
    data, _, gradient = step.first()
    return [_taken_back(gradient, data, step.inputs[1], step.get("axis", 0))]


@rule("Compress")
def _compress(step: Step) -> list[Term]:
    x, _, gradient = step.first()
    chosen = step.inputs[1].apply("NonZero")
    if step.get("axis") is None:
        return [added_at(gradient, chosen, x.apply("Size")).reshape(x.shape())]
    return [_taken_back(gradient, x, chosen, step.get("axis"))]


@rule("GatherElements", "TopK")
def _gather_elements(step: Step) -> list[Term]:
    x, _, gradient = step.first()
    indices, default = (step.outputs[1], -1) if step.op.type == "TopK" else (step.inputs[1], 0)
    return [x.full(0).apply("ScatterElements", indices, gradient, axis=step.get("axis", default), reduction="add")]


@rule("ScatterElements", "ScatterND")
def _scatter(step: Step) -> list[Term | None]:
    _, _, gradient = step.first()
    indices, updates, reduction = step.inputs[1], step.inputs[2], step.get("reduction", "none")
    if reduction not in ("none", "add"):
        raise NoGradient(f"its reduction is {reduction!r}, and only 'none' and 'add' have a gradient")
    if step.op.type == "ScatterND":
        attributes, taken = {}, gradient.apply("GatherND", indices.cast(ir.DataType.INT64))
    else:
        attributes = {"axis": step.get("axis", 0)}
        taken = gradient.apply("GatherElements", indices, **attributes)
    if reduction == "none":
        gradient = gradient.apply(step.op.type, indices, updates.full(0), **attributes)
    return [gradient, None, taken]
