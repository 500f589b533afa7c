"""What symbolic shapes prove. Every answer is False where they prove nothing."""

from collections.abc import Sequence
from itertools import zip_longest

import onnx_ir as ir

from graphweld.rules import Dim, sizes_of


def same_size(first: Dim | None, second: Dim | None) -> bool:
    return first is not None and first == second


def same_sizes(first: Sequence[Dim | None] | None, second: Sequence[Dim | None] | None) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    return all(map(same_size, first, second))


def is_single(value: ir.Value | None) -> bool:
    """Whether the value has exactly one element."""
    sizes = sizes_of(value)
    return sizes is not None and all(size == 1 for size in sizes)


def is_wider(value: ir.Value, other: ir.Value) -> bool:
    """Whether `value` has an axis that `other` lacks or would be repeated along."""
    sizes, others = sizes_of(value), sizes_of(other)
    if sizes is None or others is None:
        return False
    if len(sizes) > len(others):
        return True
    return any(small == 1 and size != 1 for size, small in zip(reversed(sizes), reversed(others), strict=False))


def covers(sizes: Sequence[Dim | None] | None, others: Sequence[Dim | None] | None) -> bool:
    """Whether broadcasting `sizes` with `others` can only give `sizes`."""
    if sizes is None or others is None or len(others) > len(sizes):
        return False
    return all(
        other == 1 or same_size(size, other) or (isinstance(size, int) and size != 1)
        for size, other in zip(reversed(sizes), reversed(others), strict=False)
    )


def broadcast(*shapes: Sequence[Dim | None]) -> tuple[Dim | None, ...]:
    """The shape of an element-wise result, with None where it depends on which size turns out to be 1."""
    result: list[Dim | None] = []
    for column in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        sizes = [size for size in column if size != 1] or [1]
        numbers = [size for size in sizes if isinstance(size, int)]
        result.append(numbers[0] if numbers else sizes[0] if len(set(sizes)) == 1 else None)
    return tuple(reversed(result))
