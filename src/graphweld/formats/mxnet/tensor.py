"""The values that translators pass around: an ONNX value with all that is known of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from graphweld.formats.mxnet.fitting import describe, may_equal
from graphweld.operators.sizes import Dim, product
from graphweld.operators.terms import Arithmetic

_END = np.iinfo(np.int64).max


class Misfit(ValueError):
    """An operand has the wrong rank or size. Raising the rank of a model input behind `blamed` may cure it."""

    def __init__(self, message: str, *blamed: Tensor) -> None:
        super().__init__(message)
        self.inputs = frozenset[str]().union(*(tensor.inputs for tensor in blamed))


class Maker(Protocol):
    """What a tensor asks of the translation that made it."""

    @property
    def tensors(self) -> Mapping[ir.Value, Tensor]: ...

    def constant(self, contents: Any, dtype: Any = None, name: str | None = None) -> Tensor: ...

    def full(self, shape: Sequence[Dim], fill: float, dtype: np.dtype) -> Tensor: ...

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor: ...

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor: ...

    def ops(self, op_type: str, operands: Sequence[Any], shapes: Sequence[Any], **attributes: Any) -> list[Tensor]: ...

    def reshape(self, tensor: Tensor, wanted: list[Dim | None]) -> Tensor: ...

    def compute(self, op_type: str, first: Dim, second: Dim) -> Dim: ...

    def quotient(self, total: Dim, part: Dim, blamed: Tensor) -> Dim: ...


@dataclass(eq=False)
class Tensor(Arithmetic):
    translation: Maker
    value: ir.Value
    dtype: np.dtype
    shape: tuple[Dim, ...]
    inputs: frozenset[str] = frozenset()  # the model inputs that it depends on
    is_data: bool = False  # whether it depends on their values, and not only on their sizes
    array: np.ndarray | None = None  # its contents, if it is a constant
    fill: float | None = None  # the one value of all its elements, as after ones_like
    has_blanks: bool = False  # whether its sizes of 1 may stand for sizes that MXNet deduces from the reader
    of_length: Callable[[Dim], Tensor] | None = None  # set on a stand-in for a range whose reader decides its length
    truth: Tensor | None = None  # the booleans that it was cast from, if any

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    def axis(self, axis: int, added: int = 0) -> int:
        """`axis` counted from the front, among this tensor's axes and `added` new ones."""
        rank = self.rank + added
        if not -rank <= axis < rank:
            raise Misfit(f"an operand of shape {describe(self.shape)} has no axis {axis}", self)
        return axis % rank

    def expect_rank(self, rank: int) -> None:
        if self.rank != rank:
            blamed = [self] if self.rank < rank else []
            raise Misfit(f"{self._called()} has shape {describe(self.shape)}, and should have rank {rank}", *blamed)

    def expect_shape(self, *shape: Dim | None, blame: Tensor | None = None) -> None:
        """None stands for any size. `blame` is the tensor that the expected sizes come from."""
        self.expect_rank(len(shape))
        if not all(size is None or may_equal(own, size) for own, size in zip(self.shape, shape, strict=True)):
            wanted = ", ".join(str(size) if isinstance(size, int) else "?" for size in shape)
            raise Misfit(
                f"{self._called()} has shape {describe(self.shape)}, and should have ({wanted})", self, blame or self
            )

    def _called(self) -> str:
        return self.value.name or "an operand"

    def apply(self, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.translation.op(op_type, self, *operands, **attributes)

    def like(self, operand: Any) -> Tensor:
        return self.translation.constant(operand, self.dtype)

    def made_by(self, *op_types: str) -> Sequence[Tensor]:
        """The operands of the node that makes this tensor, if it is one of `op_types`; otherwise nothing."""
        node = self.value.producer()
        if node is None or node.op_type not in op_types:
            return ()
        return [self.translation.tensors[value] for value in node.inputs if value is not None]

    @property
    def foldable(self) -> np.ndarray | None:
        """Its contents, unless it is a stored float weight, whose gradient needs it to have every reader."""
        return None if self.value.name and self.dtype.kind == "f" else self.array

    def cast(self, dtype: Any) -> Tensor:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.truth is not None:
            return self.truth.cast(dtype)
        if self.foldable is not None:
            with np.errstate(all="ignore"):
                return self.translation.constant(self.foldable.astype(dtype), name=self.value.name)
        result = self.apply("Cast", to=int(ir.DataType.from_numpy(dtype)))
        result.truth = self if self.dtype == np.bool_ else None
        return result

    def reshape(self, shape: Iterable[Dim | None]) -> Tensor:
        """One size may be None, and is then whatever is left."""
        return self.translation.reshape(self, list(shape))

    def flatten(self) -> Tensor:
        return self.reshape([product(self.shape)])

    def as_matrix(self) -> Tensor:
        """The first axis kept, and all others merged."""
        self.axis(0)
        return self.reshape([self.shape[0], product(self.shape[1:])])

    def at_least_vector(self) -> Tensor:
        """MXNet's classic operators give shape (1,) where NumPy gives a scalar."""
        return self if self.rank else self.reshape([1])

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.apply("Unsqueeze", [self.axis(axis, len(axes)) for axis in axes]) if axes else self

    def squeeze(self, *axes: int) -> Tensor:
        return self.apply("Squeeze", [self.axis(axis) for axis in axes]) if axes else self

    def transpose(self, *order: int) -> Tensor:
        self.expect_rank(len(order))
        order = tuple(self.axis(axis) for axis in order)
        if len(set(order)) != self.rank:
            raise ValueError(f"the axes {order} repeat")
        if order == tuple(range(self.rank)):
            return self
        if self.foldable is not None:
            return self.translation.constant(self.foldable.transpose(order), name=self.value.name)
        return self.apply("Transpose", perm=order)

    def move_axis(self, source: int, target: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(self.axis(target), order.pop(self.axis(source)))
        return self.transpose(*order)

    def swap_axes(self, first: int, second: int) -> Tensor:
        order = list(range(self.rank))
        first, second = self.axis(first), self.axis(second)
        order[first], order[second] = second, first
        return self.transpose(*order)

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        own = (None,) * (len(shape) - self.rank) + self.shape
        return self.apply(
            "Expand", [1 if old == new else new for old, new in zip(own, shape, strict=True)], shape=shape
        )

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """As in Python."""
        axis = self.axis(axis)
        if step == 0:
            raise ValueError("a slice's step is 0")
        if step == 1 and not start and stop in (None, self.shape[axis]):
            return self
        first, last = (0, _END) if step > 0 else (-1, -_END)
        bounds = [[first if start is None else start], [last if stop is None else stop], [axis]]
        return self.apply("Slice", *bounds, *([] if step == 1 else [[step]]))

    def reverse(self, *axes: int) -> Tensor:
        bounds = [[-1] * len(axes), [-_END] * len(axes), [self.axis(axis) for axis in axes], [-1] * len(axes)]
        return self.apply("Slice", *bounds, shape=self.shape) if axes else self

    def take(self, axis: int, count: Dim, start: Dim = 0) -> Tensor:
        """`count` entries along `axis`."""
        axis = self.axis(axis)
        if start == 0 and count == self.shape[axis]:
            return self
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self.apply("Slice", [start], [self.translation.compute("Add", start, count)], [axis], shape=shape)

    def split(self, axis: int, parts: int) -> list[Tensor]:
        """Into equal parts."""
        axis = self.axis(axis)
        if parts == 1:
            return [self]
        size = self.translation.quotient(self.shape[axis], parts, self)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.translation.ops("Split", [self], [shape] * parts, axis=axis, num_outputs=parts)

    def where(self, chosen: Tensor | float, other: Tensor | float) -> Tensor:
        """`chosen` where this is true. One of the two may be a number."""
        dtype = next(operand.dtype for operand in (chosen, other) if isinstance(operand, Tensor))
        pair = [x if isinstance(x, Tensor) else self.translation.constant(x, dtype) for x in (chosen, other)]
        return self.cast(np.bool_).apply("Where", *pair)
