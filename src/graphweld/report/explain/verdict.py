"""One sentence on what limits a step's speed."""

from graphweld.report.explain.records import StepReport

_SLOW_TIERS = {
    "reference": "runs in ONNX's slow reference evaluator",
    "host": "runs in NumPy, outside the native plan",
    "plugin": "runs in a backend's own kernel",
    "delegate": "runs in another runtime",
}
# Below this, calling the kernel and waking its threads takes about as long as the work.
_BRIEF_MS = 0.005
# A core does some ten operations in the time that it reads one byte from beyond its caches.
_OPERATIONS_PER_BYTE = 10


def judge(step: StepReport, peak: float | None) -> str:
    parts = [_SLOW_TIERS.get(step.tier), _speed(step, peak), step.reason]
    return "; ".join(filter(None, parts))


def _speed(step: StepReport, peak: float | None) -> str | None:
    if not step.time_ms:
        return None
    if step.time_ms < _BRIEF_MS:
        return "too brief to matter"
    if step.gflops and peak and step.flops >= _OPERATIONS_PER_BYTE * step.bytes:
        return f"{step.gflops:.0f} GFLOP/s, {step.gflops / peak:.0%} of the f32 peak"
    if not step.bytes or step.tier in _SLOW_TIERS:
        return None
    traffic = f"{step.bytes / 1e6:.2f} MB at {step.bytes / step.time_ms / 1e6:.1f} GB/s"
    return f"{'little arithmetic per byte' if step.flops else 'bound by memory or element-wise maths'}: moves {traffic}"
