"""Compiles routines to machine code, keeps it on disk, and loads it into the process."""

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from graphweld.errors import GraphweldError
from graphweld.kernels.language.code import Code
from graphweld.kernels.machine import Machine, current_machine, fingerprint
from graphweld.system.files import write_atomically

Routine = Callable[..., None]

_DIGEST_BYTES = 32
_loaded: dict[str, tuple[int, bytes]] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compile_routine(objects: MutableMapping[str, bytes], routine: Routine, *specification: Any) -> int:
    """Return the routine's address. `objects` is searched before the disk, and is told of the object code.

    For our own routines the `repr` of the specification is the key, so it must spell out everything that the code
    depends on. Anyone else's may depend on anything, and is known by the code that it emits.
    """
    is_ours = all(item.__module__.startswith("graphweld.") for item in (routine, *filter(callable, specification)))
    source = repr(specification) if is_ours else _emit_module(current_machine(), "main", routine, *specification)
    key = f"{fingerprint()} {routine.__module__} {routine.__name__} {source}"
    name = f"{routine.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in _loaded:
            machine_code = objects.get(name) or _read_cached(name)
            if machine_code is None:
                machine_code = emit_object(current_machine(), name, routine, *specification)
                _write_cached(name, machine_code)
            _loaded[name] = _load(name, machine_code), machine_code
        address, objects[name] = _loaded[name]
    return address


@functools.cache
def native_function(address: int, parameters: int) -> Callable[..., int]:
    """A routine as Python calls it, with the GIL released."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)


def _emit_module(machine: Machine, name: str, routine: Routine, *specification: Any) -> ir.Module:
    module = ir.Module()
    module.triple = machine.triple
    code = Code(module, name, machine)
    routine(code, *specification)
    if not code.builder.block.is_terminated:
        code.leave()
    return module


def emit_object(machine: Machine, name: str, routine: Routine, *specification: Any) -> bytes:
    module = _emit_module(machine, name, routine, *specification)
    target = _target(machine)
    module.data_layout = str(target.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    # Routines choose their own vectors and unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(parsed, passes)
    if folder := os.environ.get("GRAPHWELD_DUMP"):
        for suffix, text in (("ll", str(parsed)), ("s", target.emit_assembly(parsed.clone()))):
            with write_atomically(Path(folder, f"{name}.{suffix}")) as file:
                file.write(text.encode())
    return bytes(target.emit_object(parsed))


def _new_target(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


_target = functools.cache(_new_target)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target(current_machine()))


def _load(name: str, machine_code: bytes) -> int:
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return int(engine.get_function_address(name))


def cache_folder() -> Path:
    return Path(os.environ.get("GRAPHWELD_CACHE") or platformdirs.user_cache_dir("graphweld", appauthor=False))


def _seal(name: str, machine_code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + machine_code).digest()


def _read_cached(name: str) -> bytes | None:
    try:
        content = (cache_folder() / f"{name}.o").read_bytes()
    except OSError:
        return None
    seal, machine_code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return machine_code if seal == _seal(name, machine_code) else None


def _write_cached(name: str, machine_code: bytes) -> None:
    with contextlib.suppress(OSError, GraphweldError):  # a cache that cannot be written is only a miss next time
        cache_folder().mkdir(parents=True, exist_ok=True)
        with write_atomically(cache_folder() / f"{name}.o") as file:
            file.write(_seal(name, machine_code) + machine_code)
