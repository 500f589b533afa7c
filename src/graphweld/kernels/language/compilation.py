"""From a routine to object code, by way of LLVM."""

import os
import threading
import time
from collections.abc import Callable
from ctypes import string_at
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from llvmlite.binding import ffi

from graphweld.kernels.language.code import Code
from graphweld.kernels.machine import Machine
from graphweld.system.files import write_atomically

Routine = Callable[..., None]

# Whoever is inside LLVM holds this, or is in `_running`. A fork waits for both, as LLVM has locks of its own.
lock = threading.RLock()
_running: set["Compilation"] = set()


def _before_fork() -> None:
    lock.acquire()
    while _running:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=lock.release)


def emit_module(machine: Machine, name: str, routine: Routine, *specification: Any) -> ir.Module:
    module = ir.Module()
    module.triple = machine.triple
    code = Code(module, name, machine)
    routine(code, *specification)
    if not code.builder.block.is_terminated:
        code.leave()
    return module


def emit_object(machine: Machine, name: str, routine: Routine, *specification: Any) -> bytes:
    compilation = Compilation(machine, name, emit_module(machine, name, routine, *specification))
    compilation.run()
    return compilation.take_object()


def new_target(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


class Compilation:
    """One module, with a context and a target of its own. So LLVM lets any number `run` at once, on any threads."""

    def __init__(self, machine: Machine, name: str, module: ir.Module) -> None:
        self._name, self._buffer = name, None
        with lock:
            self._target = new_target(machine)
            with self._target.target_data as layout:
                module.data_layout = str(layout)
            self._context = llvm.create_context()
            self._module = llvm.parse_assembly(str(module), self._context)
            self._module.verify()
            # Routines choose their own vectors and unrolling.
            self._options = options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
            self._builder = llvm.create_pass_builder(self._target, options)
            self._passes = self._builder.getModulePassManager()
            self._problem = ffi.OutputString()

    def run(self) -> None:
        """The slow part. It calls past llvmlite's wrappers, which hold one lock for the whole process."""
        optimize, emit = ffi.lib.LLVMPY_RunNewModulePassManager._cfn, ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        try:
            with lock:
                _running.add(self)
            optimize(self._passes, self._module, self._builder)
            if folder := os.environ.get("GRAPHWELD_DUMP"):
                self._dump(folder)
            self._buffer = emit(self._target, self._module, 1, self._problem)
        finally:
            _running.discard(self)

    def take_object(self) -> bytes:
        """After `run`. This frees the rest."""
        with lock:
            if not self._buffer:
                raise RuntimeError(f"LLVM cannot compile {self._name}: {self._problem}")
            code = string_at(ffi.lib.LLVMPY_GetBufferStart(self._buffer), ffi.lib.LLVMPY_GetBufferSize(self._buffer))
            ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
            self.close()
        return code

    def close(self) -> None:
        with lock:
            for part in self._passes, self._builder, self._options, self._module, self._context, self._target:
                part.close()

    def _dump(self, folder: str) -> None:
        for suffix, text in ("ll", str(self._module)), ("s", self._target.emit_assembly(self._module.clone())):
            with write_atomically(Path(folder, f"{self._name}.{suffix}")) as file:
                file.write(text.encode())
