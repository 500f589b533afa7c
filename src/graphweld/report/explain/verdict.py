"""What limits a step's speed, and how near the step comes to that limit."""

import functools

from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.peak import measure_bandwidth, measure_peak
from graphweld.report.explain.records import StepReport
from graphweld.report.precisions import microkernel_of, multiplications_done

_SLOW_TIERS = {
    "reference": "runs in ONNX's slow reference evaluator",
    "host": "runs in NumPy, outside the native plan",
    "plugin": "runs in a backend's own kernel",
    "delegate": "runs in another runtime",
}
# Below this, calling the kernel and waking its threads takes about as long as the work.
_BRIEF_MS = 0.005


class Limits:
    """The machine's, each measured when it is first needed. `peaks` is by precision."""

    def __init__(self, threads: int) -> None:
        self.peaks: dict[str, float] = {}
        self.bandwidth: float | None = None
        self._threads = threads
        self._peak_of = functools.cache(functools.partial(measure_peak, threads))

    def arithmetic(self, row: Microkernel | None, precision: str) -> float:
        peak = self._peak_of(row)
        self.peaks[precision] = max(peak, self.peaks.get(precision, 0))
        return peak

    def memory(self) -> float:
        self.bandwidth = self.bandwidth or measure_bandwidth(self._threads)
        return self.bandwidth


def judge(step: StepReport, limits: Limits) -> None:
    """Fill in the step's `limit`, `utilization` and `verdict`."""
    speed = None
    if not step.calls:
        speed = "did not run on these inputs"
    elif step.tier in _SLOW_TIERS and step.kernel != "shape arithmetic":
        step.limit = step.tier
        speed = _SLOW_TIERS[step.tier] + (f", at {step.gflops:.1f} GFLOP/s" if step.gflops else "")
    elif step.time_ms and step.time_ms / step.calls < _BRIEF_MS:
        step.limit, speed = "overhead", "as brief as the call itself"
    elif step.time_ms and step.bytes:
        speed = _rate(step, step.time_ms, limits)
    repeats = f"runs {step.calls} times" if step.calls > 1 else None
    step.verdict = "; ".join(filter(None, [repeats, speed, step.reason]))


def _rate(step: StepReport, time_ms: float, limits: Limits) -> str:
    rate = step.bytes / time_ms / 1e6
    of_memory = rate / limits.memory()
    if step.gflops:
        row, done = microkernel_of(step.kernel), multiplications_done(step.kernel)
        precision = row.activations.name.split()[0] if row else "f32"
        name = step.precision if step.precision and precision != "f32" else precision
        of_peak = step.gflops * done / limits.arithmetic(row, name)
        # What moves faster than memory could came from a cache, whose limit is several times higher.
        if of_peak >= of_memory or (of_memory > 1 and of_peak > of_memory / 4):
            step.limit, step.utilization = "arithmetic", of_peak
            unit = "GOP/s" if precision == "int8" else "GFLOP/s"
            saving = f" ({step.gflops:.0f} by the textbook's count)" if done < 1 else ""
            return f"{step.gflops * done:.0f} {unit}{saving}, {of_peak:.0%} of the {name} peak"
    step.limit, step.utilization = "memory", of_memory if of_memory <= 1 else None
    cause = "little arithmetic per byte" if step.flops else "bound by memory or element-wise maths"
    size = f"{step.bytes / 1e6:.2f} MB" if step.bytes >= 1e5 else f"{step.bytes / 1e3:.3g} kB"
    against = "from cache" if of_memory > 1 else f"{of_memory:.0%} of memory's rate"
    return f"{cause}: moves {size} at {rate:.3g} GB/s, {against}"
