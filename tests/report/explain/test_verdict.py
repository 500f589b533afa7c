import pytest

from graphweld.report.explain.records import StepReport
from graphweld.report.explain.verdict import judge


@pytest.mark.parametrize(
    ("tier", "reason", "flops", "expected"),
    [
        ("generated", "", 10**8, "100 GFLOP/s, 25% of the f32 peak"),
        ("onednn", "", 10**6, "little arithmetic per byte: moves 2.00 MB at 2.0 GB/s"),
        ("host", "float64 has no kernel", 0, "runs in NumPy, outside the native plan; float64 has no kernel"),
    ],
)
def test_what_limits_a_step(tier, reason, flops, expected):
    step = StepReport(["n"], ["Op"], None, "kernel", tier, reason, flops, 2 * 10**6, time_ms=1.0, gflops=flops / 1e6)
    assert judge(step, peak=400) == expected
