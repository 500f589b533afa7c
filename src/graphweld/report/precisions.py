"""The arithmetic that a step runs in, which a product's kernel states in its name: "dense int8 groups x q4"."""

import re
from collections.abc import Iterable

from graphweld.kernels.machine import current_machine
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.microkernels.table import MICROKERNELS
from graphweld.runtime.placement import PlacedStep


def microkernel_of(kernel: str) -> Microkernel | None:
    """The best row that this CPU has for the arithmetic in a kernel's name."""
    rows = [row for row in MICROKERNELS if row.instruction_set.runs_on(current_machine())]
    named = [row for row in rows if row.name in kernel] or [row for row in rows if row.activations.name in kernel]
    return max(named, key=lambda row: len(row.name), default=None)


def precision_of(kernel: str) -> str | None:
    """Such as "f32", "int8" or "4-bit". Float weights count as what they are widened to, which changes no answer."""
    row = microkernel_of(kernel)
    if row is not None and row.weights.blocks is not None and row.name in kernel:
        return f"{row.weights.code_bits}-bit"
    found = re.search(r"\b(f32|bf16|int8)\b", kernel)
    return found[1] if found else None


def multiplications_done(kernel: str) -> float:
    """As a fraction of the textbook's. Winograd's method takes fewer than nine for each output of a 3x3 filter."""
    found = re.search(r"winograd F\((\d)x", kernel)
    return (int(found[1]) + 2) ** 2 / (3 * int(found[1])) ** 2 if found else 1.0


def describe_precisions(steps: Iterable[PlacedStep]) -> str:
    """What the products of a session run in, such as "int8+f32"."""
    found = {precision_of(step.kernel) for step in steps if step.tier in ("generated", "onednn")}
    return "+".join(sorted(filter(None, found), key=lambda name: (name == "f32", name))) or "f32"
