"""All rows, the best first, and the search for those that a CPU runs."""

import functools
from dataclasses import replace

from graphweld.kernels.machine import Machine
from graphweld.kernels.microkernels import activations, avx2, avx512, formats, neon, portable, sse
from graphweld.kernels.microkernels.activations import Activations
from graphweld.kernels.microkernels.formats import WeightFormat
from graphweld.kernels.microkernels.microkernel import Microkernel

MICROKERNELS = tuple(row for rows in (avx512, avx2, sse, neon, portable) for row in rows.MICROKERNELS)


@functools.cache
def microkernels_for(machine: Machine, left: Activations, right: WeightFormat | None = None) -> tuple[Microkernel, ...]:
    """A row takes its format in blocks of any size. Without a format, each row comes with its own."""
    return tuple(
        replace(row, weights=right or row.weights)
        for row in MICROKERNELS
        if row.activations == left
        and (right is None or right.name == row.weights.name)
        and row.instruction_set.runs_on(machine)
    )


def float32_microkernel(machine: Machine) -> Microkernel:
    return microkernels_for(machine, activations.FLOAT32, formats.FLOAT32)[0]
