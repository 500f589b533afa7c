"""The arguments of `compile`, checked."""

import operator
import os
from collections.abc import Iterable
from typing import Any

from graphweld import kernels
from graphweld.errors import GraphweldError, warn
from graphweld.kernels.machine import current_machine
from graphweld.kernels.microkernels.activations import BFLOAT16
from graphweld.kernels.microkernels.table import microkernels_for
from graphweld.kernels.store import Store
from graphweld.runtime.resources import default_thread_count

PRECISIONS = ("f32", "bf16")
MAX_THREADS = 1024


def as_names(names: str | Iterable[str] | None, argument: str) -> tuple[str, ...]:
    if names is None:
        return ()
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in listed):
        raise GraphweldError(f"{argument} must be a list of names, not {names!r}")
    return tuple(dict.fromkeys(listed))


def _kernel_switches(disable: Iterable[str]) -> frozenset[str]:
    """Return the names that are meant for the kernels. The others name properties, and the partitioner checks them."""
    inherited = (name.strip() for name in os.environ.get("GRAPHWELD_DISABLE", "").split(","))
    return frozenset(kernels.SWITCHES).intersection([*disable, *inherited])


def thread_count(threads: Any) -> int:
    if threads is None:
        return min(default_thread_count(), MAX_THREADS)
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or not 1 <= threads <= MAX_THREADS:
        raise GraphweldError(f"threads must be None or a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return operator.index(threads)


def warn_if_unavailable(precision: str) -> None:
    if precision == "bf16" and not microkernels_for(current_machine(), BFLOAT16):
        message = "this CPU has no bf16 instructions that graphweld can use, so the model runs in f32"
        warn(message)


def new_store(threads: Any, precision: str, tune: bool, disable: Iterable[str]) -> Store:
    if precision not in PRECISIONS:
        hint = ". For int8, compile the model that graphweld.quantize returns" if precision == "int8" else ""
        raise GraphweldError(f"precision must be {' or '.join(map(repr, PRECISIONS))}, not {precision!r}{hint}")
    warn_if_unavailable(precision)
    return Store(thread_count(threads), precision, bool(tune), _kernel_switches(disable))
