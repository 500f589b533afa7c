"""A program in the cache: its graph, packed weights and machine code. Other weights stay in the model's own files."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from graphweld.errors import GraphweldError
from graphweld.kernels.store import Store
from graphweld.runtime.cached.model_file import ModelFile
from graphweld.runtime.compiled import decode_engine, encode_engine
from graphweld.runtime.compiled.arrays import ArrayWriter
from graphweld.runtime.compiled.container import Draft, read_into_memory
from graphweld.runtime.engine import Engine
from graphweld.system.cache import cache_folder, new_entry, open_entry, size_limit

_LONGEST_WAIT = 2.0  # seconds


def read_program(key: str, file: ModelFile, store: Store) -> tuple[Engine, list[str]] | None:
    """Return the engine, and the warnings that compiling it gave."""
    entry = open_entry(f"{key}.gw-program")
    if entry is None:
        return None
    with entry:
        arrays = read_into_memory(entry, file.contents)
    if arrays is None or arrays.index.get("key") != key:
        return None
    return decode_engine(arrays.index, arrays, store), arrays.index["warnings"]


def write_program_later(
    key: str, file: ModelFile, engine: Engine, warnings: Sequence[str], has_been_called: Callable[[], bool]
) -> threading.Thread | None:
    """Start a thread that lets the first run have the cores, and then writes. The process waits for it at exit."""
    folder, limit, packed = cache_folder(), size_limit(), dict(engine.store.packed)

    def write() -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while not has_been_called() and threading.main_thread().is_alive() and time.monotonic() < deadline:
            time.sleep(0.005)
        with contextlib.suppress(OSError, MemoryError, GraphweldError):  # only a miss next time
            writer = ArrayWriter(file.contents)
            index = {"key": key, "warnings": list(warnings), **encode_engine(engine, packed, writer)}
            draft = Draft(writer, index)
            with new_entry(f"{key}.gw-program", draft.size, folder, limit) as entry:
                draft.write(entry)
                file.check()

    thread = threading.Thread(target=write, name="graphweld cache", daemon=False)
    try:
        thread.start()
    except RuntimeError:  # no more threads are to be had
        return None
    return thread
