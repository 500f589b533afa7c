"""Calls a primitive from a plan's native table."""

import weakref
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.arguments import Arguments, Function, Input, Integer, Table
from graphweld.kernels.kernel import Call, Planner
from graphweld.kernels.language import I64, Code, Pointer, Term
from graphweld.kernels.onednn.library import Library
from graphweld.kernels.onednn.openmp import with_team
from graphweld.kernels.onednn.primitives import RESULT, SCRATCHPAD, WEIGHTS, Description, Problem
from graphweld.kernels.tensors import Tensor
from graphweld.kernels.threads.pool import address_of

MOST_ARGUMENTS = 16
_IN_ORDER = 1
# About what a primitive and its machine code take. It counts against the bound on cached plans.
_PRIMITIVE_BYTES = 256 << 10


class _Functions(Arguments):
    omp_get_max_threads: Function
    omp_set_num_threads: Function
    omp_get_dynamic: Function
    omp_set_dynamic: Function
    dnnl_stream_create: Function
    dnnl_stream_destroy: Function
    dnnl_memory_create: Function
    dnnl_memory_destroy: Function
    dnnl_primitive_execute: Function


class _Execution(Arguments):
    """The same for every call of a primitive."""

    engine: Integer
    primitive: Integer
    threads: Integer
    arguments: Integer
    functions: Table  # `_Functions`
    layouts: Table  # the role and the layout of each argument


class _Operands(Arguments):
    execution: Input[np.int64]
    addresses: Table


def execute_primitive(code: Code) -> None:
    """The stream and the memory objects are made for this one call, so that other threads can share the primitive."""
    given, _, _ = code.task(_Operands)
    job = _Execution.read(code, given.execution)
    api, layouts = _Functions.read(code, job.functions), job.layouts
    stream, arguments, status = code.stack(I64, 1), code.stack(I64, 2 * MOST_ARGUMENTS), code.variable(0)

    def attempt(function: Term, *operands: Term | Pointer | int) -> None:
        with code.when(status.equals(0)):
            status.set(code.call(function, *operands) & 0xFFFFFFFF)

    stream[0] = 0
    attempt(api.dnnl_stream_create, stream, job.engine, _IN_ORDER)
    for index in code.range(job.arguments):
        arguments[2 * index], arguments[2 * index + 1] = layouts[2 * index], 0
        memory = arguments + (2 * index + 1)
        attempt(api.dnnl_memory_create, memory, layouts[2 * index + 1], job.engine, given.addresses[index])
    callers_threads, was_dynamic = code.call(api.omp_get_max_threads), code.call(api.omp_get_dynamic)
    code.call(api.omp_set_num_threads, job.threads)
    code.call(api.omp_set_dynamic, 0)
    attempt(api.dnnl_primitive_execute, job.primitive, stream[0], job.arguments, arguments)
    code.call(api.omp_set_num_threads, callers_threads)
    code.call(api.omp_set_dynamic, was_dynamic)
    for index in code.range(job.arguments):
        code.call(api.dnnl_memory_destroy, arguments[2 * index + 1])
    code.call(api.dnnl_stream_destroy, stream[0])
    code.leave(status.get())


class _Record(np.ndarray):
    """A plan keeps only the arrays that its calls read, so this one keeps the primitive that it points to."""

    primitive: "Primitive"


class Primitive:
    """Lives as long as a plan that calls it."""

    def __init__(self, library: Library, description: Description, threads: int) -> None:
        self._handle, self._layouts = with_team(description.primitive), description.layouts
        functions = _Functions(**{name: address_of(library.api, name) for name in _Functions.__annotations__})
        self._words = _Execution(
            engine=library.engine.value or 0,
            primitive=self._handle.address,
            threads=threads,
            arguments=len(self._layouts),
            functions=functions.words(),
            layouts=[word for role, layout in self._layouts.items() for word in (role, layout.handle.address)],
        ).words()

    @classmethod
    def shared(cls, planner: Planner, library: Library, problem: Problem, description: Description) -> "Primitive":
        """Layers and sessions with the same problem use one primitive."""
        key = library, problem, description.layouts[WEIGHTS].spelled()
        primitive = _alive.get(key)
        if primitive is None:
            primitive = _alive[key] = cls(library, description, problem.threads)
            planner.constant(np.broadcast_to(np.uint8(0), _PRIMITIVE_BYTES))
        return primitive

    def call(self, planner: Planner, routine: int, tensors: Mapping[int, Tensor], cycles: float) -> Call:
        """`routine` is `execute_primitive`, and `tensors` has one for each role but the scratchpad."""
        record = np.array(self._words, np.int64).view(_Record)
        record.primitive = self
        scratchpad = planner.allocate((max(self._layouts[SCRATCHPAD].size, 1),), np.dtype(np.uint8))
        addresses = [tensors.get(role, scratchpad) for role in self._layouts]
        call = _Operands(execution=planner.constant(record), addresses=addresses).call(
            routine, cycles=cycles, failure="oneDNN failed with status {status}", writes=[tensors[RESULT], scratchpad]
        )
        call.owns_threads = True
        return call


_alive: weakref.WeakValueDictionary[tuple, Primitive] = weakref.WeakValueDictionary()
