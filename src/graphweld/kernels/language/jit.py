"""Finds a routine's machine code in the process or on disk, or compiles it, and loads it."""

import ctypes
import functools
import hashlib
from collections.abc import Callable, MutableMapping
from typing import Any

import llvmlite.binding as llvm

from graphweld.kernels.language.compilation import Routine, emit_module, emit_object, lock, new_target
from graphweld.kernels.machine import current_machine, fingerprint
from graphweld.system.cache import read_entry, write_entry

Objects = MutableMapping[str, bytes]

_DIGEST_BYTES = 32
_loaded: dict[str, tuple[int, bytes]] = {}


def compile_routine(objects: Objects, routine: Routine, *specification: Any) -> int:
    """Return the routine's address. `objects` is searched before the disk, and is told of the object code."""
    name = symbol_for(routine, *specification)
    return find(objects, name) or add(objects, name, emit_object(current_machine(), name, routine, *specification))


def symbol_for(routine: Routine, *specification: Any) -> str:
    """For our own routines the `repr` of the specification is the key, so it must spell out all that decides the code.

    One from outside `kernels` may depend on anything, and is known by the code that it emits.
    """
    is_ours = all(
        item.__module__.startswith("graphweld.kernels.") for item in (routine, *filter(callable, specification))
    )
    source = repr(specification) if is_ours else emit_module(current_machine(), "main", routine, *specification)
    key = f"{fingerprint()} {routine.__module__} {routine.__name__} {source}"
    return f"{routine.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def find(objects: Objects, name: str) -> int | None:
    machine_code = _loaded[name][1] if name in _loaded else objects.get(name) or _read_cached(name)
    return None if machine_code is None else _load_once(objects, name, machine_code)


def add(objects: Objects, name: str, machine_code: bytes) -> int:
    """Load new machine code, and keep it on disk."""
    write_entry(f"{name}.o", _seal(name, machine_code) + machine_code)
    return _load_once(objects, name, machine_code)


def load_object(name: str, machine_code: bytes) -> int:
    """Return the address of the symbol `name`. The code stays for as long as the process."""
    with lock:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        return int(engine.get_function_address(name))


@functools.cache
def native_function(address: int, parameters: int) -> Callable[..., int]:
    """A routine as Python calls it, with the GIL released."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(address)


def _load_once(objects: Objects, name: str, machine_code: bytes) -> int:
    with lock:
        if name not in _loaded:
            _loaded[name] = load_object(name, machine_code), machine_code
    address, objects[name] = _loaded[name]
    return address


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_target(current_machine()))


def _seal(name: str, machine_code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + machine_code).digest()


def _read_cached(name: str) -> bytes | None:
    content = read_entry(f"{name}.o") or b""
    seal, machine_code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return machine_code if seal == _seal(name, machine_code) else None
