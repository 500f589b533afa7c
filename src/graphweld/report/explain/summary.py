"""The few lines that open an explanation."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from graphweld.report.explain.records import Explanation, StepReport
from graphweld.report.table import format_time

_FEW_STEPS = 3
_FEWEST_RUNS = 4
# Between the quartiles of the times, over their median.
_NOISY_SPREAD = 0.2
_NEAR_THE_LIMIT = 0.5
_LIMITS = {
    "arithmetic": ("arithmetic", "Only narrower arithmetic, more threads or less work would help much."),
    "memory": ("memory or element-wise maths", "Smaller weights or a larger batch would help."),
    "overhead": ("the cost of calls", "A larger batch would spread it."),
    "host": ("NumPy", "Each step says why no kernel took it."),
    "reference": ("ONNX's reference evaluator", "Give those operators a kernel, or hand them to another runtime."),
    "plugin": ("a backend's own kernels", ""),
    "delegate": ("another runtime", ""),
}


def summarize(explanation: Explanation) -> list[tuple[str, str]]:
    """Pairs of a heading and a sentence."""
    fates = Counter(node.fate for node in explanation.nodes)
    gone = "".join(f", {fates[fate]} {fate}" for fate in ("folded", "removed") if fates[fate])
    nodes = (
        "Nodes",
        f"{len(explanation.nodes)} in the file: {fates['runs']} run in {len(explanation.steps)} steps{gone}",
    )
    if not explanation.time_ms or explanation.quartiles_ms is None:
        tiers = Counter(step.tier for step in explanation.steps)
        return [("Steps", ", ".join(f"{count} {tier}" for tier, count in tiers.most_common()) or "none"), nodes]
    steps = explanation.steps
    low, high = map(format_time, explanation.quartiles_ms)
    slowest = sorted(steps, key=lambda step: -(step.share or 0))[:_FEW_STEPS]
    return [
        (
            "Time",
            f"{format_time(explanation.time_ms)} ms (quartiles {low} to {high}): {_shares(steps, lambda s: s.tier)}",
        ),
        ("Limit", _binding_limit(steps)),
        ("Kernels", _shares(steps, lambda step: step.kernel, _FEW_STEPS + 1)),
        ("Slowest", ", ".join(f"{step.name} {step.share:.0%}" for step in slowest)),
        nodes,
    ]


def noise_warnings(totals: np.ndarray, steps: Sequence[StepReport]) -> list[str]:
    """`totals` has the seconds of each run."""
    low, middle, high = np.percentile(totals, [25, 50, 75])
    if len(totals) < _FEWEST_RUNS:
        return ["the runs are too few to tell how steady the times are. Raise --runs"]
    # Interruptions can be so regular that whole runs look steady, while they hit other steps each time.
    of_steps = sum(step.quartiles_ms[1] - step.quartiles_ms[0] for step in steps if step.quartiles_ms) / 1e3
    lost = middle - sum(step.time_ms or 0 for step in steps) / 1e3
    if (spread := max(high - low, of_steps, lost) / (middle or 1)) > _NOISY_SPREAD:
        return [f"the machine was too noisy to trust these times, which spread by {spread:.0%}. Stop other work"]
    if any((step.utilization or 0) > 1.1 and (step.share or 0) > 0.01 for step in steps):
        return ["a step beat the machine's measured peak, so other work probably slowed that measurement"]
    return []


def _time_by(steps: Sequence[StepReport], key: Callable[[StepReport], str | None]) -> list[tuple[str, float]]:
    shares: dict[str, float] = {}
    for step in steps:
        if (name := key(step)) is not None:
            shares[name] = shares.get(name, 0) + (step.share or 0)
    return sorted(shares.items(), key=lambda item: -item[1])


def _shares(steps: Sequence[StepReport], key: Callable[[StepReport], str], most: int | None = None) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in _time_by(steps, key)[:most] if share >= 0.005)


def _binding_limit(steps: Sequence[StepReport]) -> str:
    limit, share = next(iter(_time_by(steps, lambda step: step.limit)), ("overhead", 1.0))
    name, remedy = _LIMITS[limit]
    rated = [step for step in steps if step.limit == limit and step.utilization is not None]
    weights = [step.share or 0 for step in rated]
    binding = f"{name}, for {share:.0%} of the time"
    if rated and sum(weights) > share / 2:
        reached = np.average([step.utilization or 0 for step in rated], weights=weights)
        binding += f", at {reached:.0%} of the machine's peak"
        remedy = remedy if reached > _NEAR_THE_LIMIT else ""
    return f"{binding}. {remedy}".rstrip()
