from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels.language.compilation import emit_object
from graphweld.kernels.machine import Machine, current_machine
from graphweld.kernels.microkernels import formats
from graphweld.kernels.microkernels.table import MICROKERNELS
from graphweld.kernels.products import self_check
from graphweld.kernels.products.rows import pack_rows
from graphweld.kernels.products.tiles import TILE_ROWS, WIDEST_PANEL, unpack_tile
from graphweld.kernels.store import Store
from tests.kernels.emulation import CPUS, pretend
from tests.kernels.support import build, kernels_of

X86 = "x86_64-unknown-linux-gnu"
# From the fewest features to the most, so that each row meets the least CPU that claims to run it.
TARGETS = [
    Machine(X86, "x86-64", "+sse2"),
    Machine(X86, "haswell", "+avx2,+fma,+f16c"),
    *(Machine(X86, cpu, ",".join(f"+{name}" for name in features.split())) for cpu, features in CPUS.items()),
    Machine("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"),
    Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"),
    Machine("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+dotprod,+i8mm,+bf16"),
]
every_row = pytest.mark.parametrize("row", MICROKERNELS, ids=lambda row: f"{row.instruction_set.name}: {row.name}")


def least_target(row):
    return next(machine for machine in TARGETS if row.instruction_set.runs_on(machine))


def test_rows_differ_and_their_tiles_fit_the_scratch():
    assert len({(row.instruction_set.name, row.activations.name, row.weights.name) for row in MICROKERNELS}) == len(
        MICROKERNELS
    )
    assert all(row.rows <= TILE_ROWS and row.vectors <= WIDEST_PANEL for row in MICROKERNELS)


@every_row
def test_every_row_compiles_for_its_target(row):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = least_target(row)
    if machine.is_x86 and not current_machine().is_x86:
        pytest.skip("LLVM parses written instructions only for the host")
    # A tile that unpacks has one height, and needs the most registers.
    assert emit_object(machine, "tile", unpack_tile, row, row.vectors)
    assert emit_object(machine, "rows", pack_rows, row, "int8" if row.activations.sums_integers else "float32", None)


@every_row
def test_every_row_agrees_with_numpy(row, monkeypatch):
    """On this CPU if it can, and else emulated."""
    target = least_target(row)
    if row.instruction_set.name in ("portable", "SSE2", "AVX2"):
        monkeypatch.setenv("GRAPHWELD_ISA", "avx2" if target.has("avx2") else "sse")
    if not row.instruction_set.runs_on(current_machine()):
        if target.cpu not in CPUS:
            pytest.skip("this CPU cannot run it")
        pretend(monkeypatch, target.cpu)
    # The smallest tile has the least code to compile. 4 bits also stand for wider panels and other kinds of block.
    small = replace(row, rows=2, vectors=1)
    assert self_check.agrees_with_numpy(Store(1), small)
    if row.weights == formats.Q4:
        weights = replace(row.weights, blocks=formats.Blocks(64, formats.FLOAT16, formats.UINT8))
        assert self_check.agrees_with_numpy(Store(1), replace(small, vectors=2, weights=weights))


def test_a_row_that_differs_from_numpy_steps_aside_with_a_warning(monkeypatch):
    pretend(monkeypatch, "skylake-avx512")
    monkeypatch.setattr(self_check, "_verdicts", {})
    run = self_check._run
    monkeypatch.setattr(self_check, "_run", lambda call: (run(call), call.writes[0].buffer.constant.fill(1)))
    x, w = np.ones((2, 256), np.float32), np.full((256, 256), 3, np.float32)
    with pytest.warns(gw.GraphweldWarning, match="product for AVX-512 differs from NumPy"):
        session = gw.compile(build("y = MatMul(x, w)", {"x": x}, {"w": w}))
    assert kernels_of(session) == ["dense f32"]
    np.testing.assert_array_equal(session.run({"x": x})["y"], x @ w)
