"""Tells whether arrays have been written to, by reading them again as fast as memory allows.

The hash is NH: each pair of words has random keys added, and their products are summed. So any change to a block
goes unnoticed with a chance of at most 2^-32. It runs as a session of its own, and so on the engine's threads.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.array_utils import byte_bounds

from graphweld.kernels import (
    I8,
    I32,
    I64,
    Arguments,
    Code,
    Input,
    Kernel,
    Node,
    Output,
    Planner,
    Pointer,
    Shared,
    Store,
    Tensor,
    Term,
    Value,
)
from graphweld.kernels.kernel import required
from graphweld.partitioner import ByOpName
from graphweld.runtime.compiler import compile
from graphweld.runtime.session import Session

_CHUNK = 128 << 10  # bytes that have one checksum
_BLOCK = 8 << 10  # bytes that share the keys, which stay in the first cache
_STEP = 64
_PREFETCH = 1024
_ODD = 0x5851F42D4C957F2D


class Checksums:
    """The arrays must outlive it."""

    def __init__(self, arrays: Sequence[np.ndarray], threads: int) -> None:
        chunks = [
            (start, min(_CHUNK, high - start), index)
            for index, (low, high) in enumerate(byte_bounds(array.view(f"V{array.itemsize}")) for array in arrays)
            for start in range(low, high if arrays[index].size else low, _CHUNK)
        ]
        table = np.array(chunks, np.int64).reshape(-1, 3)
        keys = np.random.default_rng().integers(-(2**31), 2**31, _BLOCK // 4, np.int32)
        self._session, self._owners = _session(threads), table[:, 2]
        self._feeds = {"chunks": np.ascontiguousarray(table[:, :2]), "keys": keys}
        self._first = self._take()

    def changed(self) -> list[int]:
        """The indices of the arrays that differ from what they were at first."""
        differs = self._take() != self._first
        return sorted(set(self._owners[differs].tolist())) if differs.any() else []

    def _take(self) -> np.ndarray:
        return self._session.run(self._feeds)["sums"] if self._owners.size else self._owners


class _Job(Arguments):
    chunks: Input[np.int64]  # the address and the size of each
    keys: Input[np.int32]
    sums: Output[np.int64]
    share: Shared


def add_up(code: Code) -> None:
    job, _, _ = code.task(_Job)
    for chunk in code.range(*job.share):
        data, size = Pointer.at(job.chunks[2 * chunk], I8), job.chunks[2 * chunk + 1]
        total, whole = code.variable(0), size - size % _STEP
        for block in code.range(0, whole, _BLOCK):
            products = code.variable(code.vector(0, I32).reinterpret(I64, code.lanes // 2))
            for at in code.range(0, (whole - block).at_most(_BLOCK), _STEP):
                (data + block + at + _PREFETCH).prefetch()
                for offset in range(0, _STEP, 4 * code.lanes):
                    words = (data + block + at + offset).load(4 * code.lanes).reinterpret(I32, code.lanes)
                    pairs = (words + job.keys.plus_bytes(at + offset).load(code.lanes)).reinterpret(
                        I64, code.lanes // 2
                    )
                    products.set(products + (pairs & 0xFFFFFFFF) * ((pairs >> 32) & 0xFFFFFFFF))
            total.set(total * _ODD + products.get().fold(Term.__add__).lane(0))
        for at in code.range(whole, size):
            total.set(total * _ODD + data[at].to(I64))
        job.sums[chunk] = total.get()


class _AddUp(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self.node, self._routine = node, store.routine(add_up)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        chunks, keys = (planner.dense(required(value)) for value in self.node.inputs)
        count = chunks.shape[0]
        sums = planner.allocate((count,), chunks.dtype)
        job = _Job(chunks=chunks, keys=keys, sums=sums, share=count)
        planner.call(job.call(self._routine, cycles=count * _CHUNK / 8, threads=planner.threads))
        return {required(self.node.outputs[0]): sums}


class _TakeChecksums(ByOpName):
    def create_kernel(self, group: object) -> type[Kernel]:
        return _AddUp


@functools.cache
def _session(threads: int) -> Session:
    chunks, keys = ir.val("chunks", ir.DataType.INT64, ["n", 2]), ir.val("keys", ir.DataType.INT32, [_BLOCK // 4])
    sums = ir.val("sums", ir.DataType.INT64, ["n"])
    node = ir.Node("graphweld.pytorch", "Checksums", [chunks, keys], outputs=[sums])
    graph = ir.Graph([chunks, keys], [sums], nodes=[node], opset_imports={"": 18, node.domain: 1})
    return compile(ir.Model(graph, ir_version=10), [_TakeChecksums([node.op_type]), "static_shape"], threads=threads)
