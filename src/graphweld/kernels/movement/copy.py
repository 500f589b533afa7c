"""Copies between any two layouts."""

from collections.abc import Sequence

from graphweld.kernels.arguments import Arguments, Function
from graphweld.kernels.blocks import Block, Walker, read_table
from graphweld.kernels.kernel import Call
from graphweld.kernels.language import F32, I8, I16, I32, I64, Code, Pointer, Term
from graphweld.kernels.language.halves import narrow_to_half, widen_half
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor, merge_axes

ELEMENTS = {1: I8, 2: I16, 4: I32, 8: I64}


def is_copyable(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize in ELEMENTS and not tensor.dtype.hasobject


def transpose(vectors: Sequence[Term]) -> list[Term]:
    """Transpose a square of vectors, by swapping ever smaller blocks across the diagonal."""
    result, count = list(vectors), len(vectors)
    size = count // 2
    while size:
        low = [lane + count - size if lane & size else lane for lane in range(count)]
        high = [lane + count if lane & size else lane + size for lane in range(count)]
        for row in range(count):
            if not row & size:
                upper, lower = result[row], result[row + size]
                result[row], result[row + size] = upper.shuffle(low, lower), upper.shuffle(high, lower)
        size //= 2
    return result


def copy_matrix(code: Code, itemsize: int) -> None:
    """All strides are in bytes."""
    source, row_stride, column_stride, target, pitch, step, rows, columns = code.parameters(8)
    element, lanes = ELEMENTS[itemsize], code.lanes * 4 // itemsize

    def read(row: Term, column: Term) -> Pointer:
        return Pointer.at(source, element).plus_bytes(row * row_stride + column * column_stride)

    def write(row: Term, column: Term) -> Pointer:
        return Pointer.at(target, element).plus_bytes(row * pitch + column * step)

    def one_by_one(top: Term, bottom: Term, left: Term) -> None:
        for row in code.range(top, bottom):
            for column in code.range(left, columns):
                write(row, column)[0] = read(row, column)[0]

    dense, zero = step.equals(itemsize), code.integer(0)
    with code.when(dense & (column_stride.equals(itemsize) | column_stride.equals(0))):
        for repeats in code.either(column_stride.equals(0)):
            for row in code.range(rows):
                start, end = read(row, zero), write(row, zero)
                for column, mask in code.vectors(columns, lanes):
                    (end + column).store(start[0].splat(lanes) if repeats else (start + column).load(lanes, mask), mask)
        code.leave()
    side = code.lanes if itemsize <= 4 else code.lanes // 2
    squares = dense & row_stride.equals(itemsize)
    square_rows, square_columns = squares.select(rows & -side, 0), columns & -side
    for row in code.range(0, square_rows, side):
        for column in code.range(0, square_columns, side):
            for index, vector in enumerate(transpose([read(row, column + index).load(side) for index in range(side)])):
                write(row + index, column).store(vector)
    one_by_one(zero, square_rows, square_columns)
    one_by_one(square_rows, rows, zero)


class _Copying(Arguments):
    copy_matrix: Function


def convert_matrix(code: Code, widens: bool) -> None:
    """`copy_matrix` from float16 to float32, or back."""
    source, row_stride, column_stride, target, pitch, step, rows, columns = code.parameters(8)
    read, written, convert = (I16, F32, widen_half) if widens else (F32, I16, narrow_to_half)
    for dense in code.either(column_stride.equals(2 if widens else 4) & step.equals(4 if widens else 2)):
        for row in code.range(rows):
            start, end = Pointer.at(source + row * row_stride, read), Pointer.at(target + row * pitch, written)
            if dense:
                for at in code.vectors(columns):
                    end[at] = convert(code, start[at])
                continue
            for column in code.range(columns):
                number = start.plus_bytes(column * column_stride)[0].splat(code.lanes)
                end.plus_bytes(column * step)[0] = convert(code, number).lane(0)


def copy_block(code: Code) -> None:
    block = Block.parameters(code)
    operands, job = read_table(code, block, 2, _Copying)
    source, target = (
        (item.at(block.first_row, block.first_column), item.row_stride, item.column_stride) for item in operands
    )
    code.call(job.copy_matrix, *source, *target, block.rows, block.columns)


class Copier:
    """Compiles for float32 at once, and for other sizes when they are first copied."""

    def __init__(self, store: Store) -> None:
        self._store, self._walker = store, Walker(store, store.routine(copy_block))
        store.routine(copy_matrix, 4)

    def call(self, source: Tensor, target: Tensor) -> Call:
        """The types are the same, or else float16 and float32."""
        order, size = target.memory_order(), target.dtype.itemsize
        pair = source.broadcast(target.shape).transposed(order), target.transposed(order)
        axes = merge_axes(pair[1].shape, [tensor.strides for tensor in pair])
        across = [axis for axis in axes[:-1] if axis[1][0] == size and axes[-1][1][0] not in (0, size)]
        if across:  # the source's dense axis becomes the rows, so that whole squares can be transposed
            axes.remove(across[0])
            axes.insert(-1, across[0])
        plain = not axes or axes[-1][1] in ((0, size), (size, size))
        routine = (copy_matrix, size) if source.dtype.itemsize == size else (convert_matrix, size == 4)
        return self._walker.call(
            pair,
            axes,
            scalars=_Copying(copy_matrix=self._store.routine(*routine)).words(),
            cycles_per_element=size / 16 if plain else 1.0,
            row_grain=16 if across else 1,
        )
