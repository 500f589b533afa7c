"""Runs a session over the rows of an Arrow table. A row is one item along the first axis of every input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from graphweld.errors import GraphweldError
from graphweld.runtime.program import Port
from graphweld.runtime.session import Session


def check_columns(session: Session, columns: Sequence[str], keep: Sequence[str] | None) -> None:
    listed = ", ".join(columns)
    for port in (*session.inputs, *session.outputs):
        if port.containers or port.shape == ():
            if port.optional and port.name not in columns:
                continue
            raise GraphweldError(f"{port.name!r} has no batch axis, so it cannot be a column")
    for port in session.inputs:
        if not port.optional and port.name not in columns:
            raise GraphweldError(f"there is no column for the input {port.name!r}. The columns are: {listed}")
    if not any(port.name in columns for port in session.inputs):
        raise GraphweldError(f"no column is an input of the model. The columns are: {listed}")
    for name in keep or ():
        if name not in columns:
            raise GraphweldError(f"there is no column {name!r} to keep. The columns are: {listed}")
    for port in session.outputs:
        if port.name in (columns if keep is None else keep):
            raise GraphweldError(f"the output {port.name!r} has the name of a column; leave that out with --keep")


def run_table(session: Session, table: pa.Table, keep: Sequence[str] | None = None) -> pa.Table:
    """Return the columns to `keep`, by default all, and a column for each output. Rows stay in order."""
    ports = [port for port in session.inputs if port.name in table.column_names]
    cells = [_read_column(table[port.name], port) for port in ports]
    # Padding could change the answers, so only rows of the same shapes run together.
    groups: dict[tuple[Any, ...], list[int]] = {}
    for row in range(table.num_rows):
        groups.setdefault(tuple(column[row].shape for column in cells), []).append(row)
    fixed = next((port.shape[0] for port in ports if port.shape and isinstance(port.shape[0], int)), None)

    order: list[int] = []
    pieces: dict[str, list[pa.Array]] = {port.name: [] for port in session.outputs}
    for group in groups.values():
        size = fixed or len(group)
        for start in range(0, len(group), size):
            rows = group[start : start + size]
            filled = rows + rows[-1:] * (size - len(rows))
            feeds = {
                port.name: np.stack([column[row] for row in filled]) for port, column in zip(ports, cells, strict=True)
            }
            for name, array in session.run(feeds).items():
                if array.shape[:1] != (size,):
                    raise GraphweldError(
                        f"the output {name!r} has the shape {array.shape} for {size} rows, so it cannot be a column. "
                        "Leave it out with --outputs"
                    )
                pieces[name].append(_as_lists(array[: len(rows)]))
            order += rows

    result = table.select(table.column_names if keep is None else list(keep))
    columns = {name: pa.concat_arrays(parts).take(np.argsort(order)) for name, parts in pieces.items()}
    return pa.table({**dict(zip(result.column_names, result.columns, strict=True)), **columns})


def _read_column(column: pa.ChunkedArray, port: Port) -> list[np.ndarray]:
    cells = [cell for chunk in column.chunks for cell in _read_cells(chunk, port.name)]
    item = None if port.shape is None else port.shape[1:]
    sizes = [size for size in item or () if isinstance(size, int)]
    if item is None or len(sizes) != len(item):
        return cells
    # Parquet has no tensors, so people often flatten them.
    return [cell.reshape(sizes) if cell.ndim <= 1 and cell.size == math.prod(sizes) else cell for cell in cells]


def _read_cells(array: pa.Array, name: str) -> list[np.ndarray]:
    if len(array) == 0:
        return []
    if array.null_count:
        raise GraphweldError(f"column {name!r} has a null")
    if isinstance(array, pa.FixedShapeTensorArray):
        values = array.to_numpy_ndarray()
    elif isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _read_lists(array, name)
    elif isinstance(array, pa.DictionaryArray):
        return _read_cells(array.dictionary_decode(), name)
    else:  # numbers, strings, and Ray's own tensor types
        values = array.to_numpy(zero_copy_only=False)
        if values.dtype.hasobject and isinstance(values[0], np.ndarray):
            return list(values)
    return [values[row, ...] for row in range(len(values))]


def _read_lists(array: pa.Array, name: str) -> list[np.ndarray]:
    """Read nested lists, in which the cells may differ in shape, but each must be rectangular."""
    shapes = np.empty((len(array), 0), np.int64)
    owners = np.arange(len(array))  # the cell that each item of this level is part of
    while isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = pc.list_value_length(array).to_numpy()
        sizes = np.zeros(len(shapes), np.int64)
        sizes[owners] = lengths
        if (sizes[owners] != lengths).any():
            raise GraphweldError(f"column {name!r} has a cell whose inner lists differ in length")
        shapes, array = np.column_stack([shapes, sizes]), array.flatten()
        if array.null_count:
            raise GraphweldError(f"column {name!r} has a null")
        if pa.types.is_nested(array.type):
            owners = np.repeat(owners, lengths)
    cells = np.split(array.to_numpy(zero_copy_only=False), np.cumsum(shapes.prod(axis=1))[:-1])
    return [cell.reshape(shape) for cell, shape in zip(cells, shapes, strict=True)]


def _as_lists(array: np.ndarray) -> pa.Array:
    """Plain nested lists, which every reader of Parquet understands."""
    flat = array.reshape(-1)
    if flat.dtype.kind == "V" or flat.dtype.name.startswith("float8"):  # bfloat16 and others that Arrow lacks
        flat = flat.astype(np.float32)
    result = pa.array(flat, pa.string() if flat.dtype.hasobject else None)
    for axis in reversed(range(1, array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
        result = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), result)
    return result
