import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import graphweld as gw
from graphweld.kernels import peak
from graphweld.kernels.language import Term
from graphweld.kernels.language.compilation import emit_object
from graphweld.kernels.machine import current_machine
from graphweld.kernels.microkernels import portable
from graphweld.kernels.store import Store

SCRIPT = """
from graphweld.kernels.language import jit
from graphweld.kernels.store import Store

emit_object = jit.emit_object
jit.emit_object = lambda *arguments: print("compiled") or emit_object(*arguments)

def add_one(code):
    code.leave(code.parameters(1)[0] + 1)

print(Store(1).run(add_one, (), 41))
"""


def run_with_cache(folder):
    environment = os.environ | {"GRAPHWELD_CACHE": str(folder)}
    return subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, check=True
    ).stdout.split()


def test_machine_code_is_kept_on_disk_and_damage_is_only_a_miss(tmp_path):
    assert run_with_cache(tmp_path) == [b"compiled", b"42"]
    assert run_with_cache(tmp_path) == [b"42"]
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert run_with_cache(tmp_path) == [b"compiled", b"42"]


def test_a_cache_that_cannot_be_written_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    assert run_with_cache(tmp_path / "file" / "cache") == [b"compiled", b"42"]


def test_the_instruction_set_can_be_narrowed(monkeypatch):
    monkeypatch.setenv("GRAPHWELD_ISA", "sse")
    assert current_machine().lanes == 4
    monkeypatch.setenv("GRAPHWELD_ISA", "mmx")
    with pytest.raises(gw.GraphweldError, match="GRAPHWELD_ISA is 'mmx'"):
        current_machine()


def test_the_peak_is_the_work_done_over_the_time_taken(monkeypatch):
    """With a clock by which a round takes a millisecond, and the multiply-adds that the routine really emits."""
    row = portable.MICROKERNELS[0]
    emitted, times_plus = [], Term.times_plus
    monkeypatch.setattr(Term, "times_plus", lambda *terms: emitted.append(terms[0].lanes) or times_plus(*terms))
    emit_object(current_machine(), "peak", peak.multiply_and_add, row)
    lanes, steps, run = sum(emitted), [], Store.run
    monkeypatch.setattr(Store, "run", lambda *arguments: steps.append(arguments[-1]) or run(*arguments))
    monkeypatch.setattr(peak, "time", SimpleNamespace(perf_counter=lambda: len(steps) / 1000))
    assert peak.measure_peak(1, row) == pytest.approx(2 * lanes * steps[-1] / 1e-3 / 1e9)
    assert lanes >= 8 * current_machine().lanes  # enough independent sums to keep two multipliers busy
