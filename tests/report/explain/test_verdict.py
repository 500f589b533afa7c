import numpy as np
import pytest

from graphweld.kernels.machine import current_machine
from graphweld.kernels.microkernels.table import MICROKERNELS
from graphweld.kernels.peak import measure_bandwidth, measure_peak
from graphweld.report.explain import verdict
from graphweld.report.explain.records import StepReport
from graphweld.report.explain.summary import noise_warnings
from graphweld.report.precisions import precision_of

ROWS = {row.activations.name: row for row in reversed(MICROKERNELS) if row.instruction_set.runs_on(current_machine())}


def judged(monkeypatch, kernel, tier="generated", reason="", flops=0, size=2 * 10**6, calls=1):
    """On a machine that does 400 GFLOP/s in floats, 1000 GOP/s in integers, and reads 20 GB/s."""
    monkeypatch.setattr(verdict, "measure_peak", lambda _, row: 1000 if row and "int8" in row.activations.name else 400)
    monkeypatch.setattr(verdict, "measure_bandwidth", lambda _: 20)
    step = StepReport("n", ["n"], ["Op"], None, kernel, tier, reason, precision_of(kernel), "", flops, size, calls)
    step.time_ms, step.gflops = 1.0, flops / 1e6
    verdict.judge(step, verdict.Limits(1))
    return step.limit, step.verdict


@pytest.mark.parametrize(
    ("step", "limit", "words"),
    [
        ({"kernel": "dense f32", "flops": 10**8}, "arithmetic", "100 GFLOP/s, 25% of the f32 peak"),
        ({"kernel": "dense int8 groups x q4", "flops": 9 * 10**8}, "arithmetic", "900 GOP/s, 90% of the 4-bit peak"),
        ({"kernel": "winograd F(4x4) f32", "flops": 8 * 10**8}, "arithmetic", "textbook's count), 50% of the f32 peak"),
        ({"kernel": "dense f32", "flops": 10**6}, "memory", "moves 2.00 MB at 2 GB/s, 10% of memory's rate"),
        ({"kernel": "rows", "size": 5 * 10**7}, "memory", "at 50 GB/s, from cache"),
        ({"kernel": "Add", "tier": "host", "reason": "float64"}, "host", "outside the native plan; float64"),
        ({"kernel": "rows", "calls": 0}, None, "did not run"),
    ],
)
def test_what_limits_a_step(monkeypatch, step, limit, words):
    found, text = judged(monkeypatch, **step)
    assert found == limit
    assert words in text


def test_a_step_of_unknown_size_is_not_rated(monkeypatch):
    assert judged(monkeypatch, "convolution f32", size=0) == (None, "")


@pytest.mark.parametrize("name", ROWS)
def test_every_arithmetic_of_this_cpu_can_be_measured(name):
    assert 0 < measure_peak(1, ROWS[name]) < 1e5  # a loop that was optimized away would give more


def test_the_bandwidth_can_be_measured():
    assert 0 < measure_bandwidth(2) < 1e4


def test_noise_is_told_from_steady_times():
    def warnings(totals, quartiles):
        step = StepReport("n", [], [], None, "rows", "generated", time_ms=np.median(totals), quartiles_ms=quartiles)
        return " ".join(noise_warnings(np.array(totals) / 1e3, [step]))

    assert warnings([10, 10.1, 10.2, 10.3, 30], [10.1, 10.3]) == ""
    assert "too noisy" in warnings([10, 11, 15, 19, 30], [11, 19])
    assert "too noisy" in warnings([10, 10.1, 10.2, 10.3, 10.4], [5, 15])
    assert "too few" in warnings([10], [10, 10])
