"""Compiles routines on other threads, while the caller goes on to emit more.

The caller needs each address at once, so it gets that of a stub, which jumps to wherever its slot points.
"""

import collections
import contextlib
import ctypes
import itertools
import threading
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm

from graphweld.kernels.language import jit
from graphweld.kernels.language.compilation import Compilation, Routine, emit_module, lock, new_target
from graphweld.kernels.machine import current_machine

_STUBS_PER_BLOCK = 32
_MOST_WORKERS = 4  # emitting takes a quarter of the time that LLVM does, so more would find no work
# A thunk passes on whatever arguments it was given, in registers or on the stack.
_STUB = """
define private void @stub{index}(...) nounwind "thunk" {{
  %target = load ptr, ptr getelementptr (ptr, ptr @{table}, i64 {slot})
  musttail call void (...) %target(...)
  ret void
}}"""

_blocks = itertools.count()
_spare_stubs: list[tuple[int, ctypes.c_void_p]] = []


@dataclass(eq=False)
class _Job:
    name: str
    compilation: Compilation
    slot: ctypes.c_void_p
    has_run: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None
    callback: Any = None


class BackgroundCompiler:
    """Its addresses may be called at any time: one whose code is not ready waits for it. Leave by `finish`."""

    def __init__(self, objects: jit.Objects, threads: int) -> None:
        self._objects, self._threads = objects, min(threads, _MOST_WORKERS)
        self._queue: collections.deque[_Job] = collections.deque()
        self._unfinished: dict[int, _Job] = {}  # by the address of the stub
        self._workers: list[threading.Thread] = []
        self._called_early: list[_Job] = []
        self._finishing = threading.Lock()

    def compile_routine(self, routine: Routine, *specification: Any) -> int:
        name, machine = jit.symbol_for(routine, *specification), current_machine()
        if address := jit.find(self._objects, name):
            return address
        if address := next((stub for stub, job in self._unfinished.items() if job.name == name), None):
            return address
        for stub in [stub for stub, job in self._unfinished.items() if job.has_run.is_set()]:
            self.wait_for(stub)  # which frees a few megabytes of LLVM's
        module = emit_module(machine, name, routine, *specification)
        stub, slot = _new_stub()
        job = self._unfinished[stub] = _Job(name, Compilation(machine, name, module), slot)
        self._wait_on_call(stub, job, len(module.get_global(name).args))
        self._queue.append(job)
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        if len(self._workers) < self._threads:
            self._workers.append(threading.Thread(target=self._work, name="graphweld compiler"))
            with contextlib.suppress(RuntimeError):  # without threads, `finish` does the work
                self._workers[-1].start()
        return stub

    def wait_for(self, address: int) -> None:
        with self._finishing:
            if (job := self._unfinished.get(address)) is None:
                return
            try:
                self._queue.remove(job)
            except ValueError:
                job.has_run.wait()
            else:
                self._run(job)
            if job.error is not None:
                raise job.error
            job.slot.value = jit.add(self._objects, job.name, job.compilation.take_object())
            del self._unfinished[address]

    def finish(self) -> None:
        for address in list(self._unfinished):
            self.wait_for(address)
        for job in self._called_early:
            if job.error is not None:
                raise job.error

    def abandon(self) -> None:
        """Stop the workers. The addresses of what was not finished must never be called."""
        self._queue.clear()
        for worker in self._workers:
            if worker.is_alive():
                worker.join()
        for job in self._unfinished.values():
            job.compilation.close()

    def _wait_on_call(self, stub: int, job: _Job, parameters: int) -> None:
        def call_when_ready(*words: int) -> int:
            self._called_early.append(job)
            try:
                self.wait_for(stub)
            except BaseException as error:  # none can pass through the native caller
                job.error = error
                return 0
            return jit.native_function(stub, parameters)(*words)

        job.callback = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(call_when_ready)
        job.slot.value = ctypes.cast(job.callback, ctypes.c_void_p).value

    def _work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._run(self._queue.popleft())

    @staticmethod
    def _run(job: _Job) -> None:
        try:
            job.compilation.run()
        except Exception as error:
            job.error = error
        job.has_run.set()


def _new_stub() -> tuple[int, ctypes.c_void_p]:
    """Return its address and its slot."""
    with lock:
        if not _spare_stubs:
            # The table has each stub's address, and then its slot.
            table, indices = f"graphweld_stubs_{next(_blocks)}", range(_STUBS_PER_BLOCK)
            words = ", ".join(f"ptr @stub{index}, ptr null" for index in indices)
            text = (
                f'target triple = "{current_machine().triple}"\n@{table} = global [{2 * len(indices)} x ptr] [{words}]'
            )
            text += "".join(_STUB.format(index=index, table=table, slot=2 * index + 1) for index in indices)
            with new_target(current_machine()) as target, llvm.parse_assembly(text) as module:
                start = jit.load_object(table, target.emit_object(module))
            for address in range(start, start + 16 * len(indices), 16):
                stub = ctypes.c_int64.from_address(address).value
                _spare_stubs.append((stub, ctypes.c_void_p.from_address(address + 8)))
        return _spare_stubs.pop()
