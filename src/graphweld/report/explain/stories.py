"""Tells what became of each of the user's nodes, and gives their names to what the rewrites made."""

import re
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from graphweld.graph.groups import operators_in
from graphweld.graph.lineage import Lineage, Story
from graphweld.report.explain.records import NearMiss, NodeReport, StepReport

# The steps that gather what does no work on a run.
FREE_KERNELS = ("views", "shape arithmetic")
_PUNCTUATION = ",;:.'\"()"


class UserNames:
    """Translates the name that a node or group had at any stage."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._given = {story.name for story in lineage.stories}

    def of_all(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(own for name in names for own in self._of(name)))

    def in_sentence(self, sentence: str) -> str:
        def translate(word: re.Match[str]) -> str:
            name = word[0].strip(_PUNCTUATION).removesuffix("'s")
            # A word that is a name only by chance, such as an operator's, has no digit or underscore.
            is_ours = name not in self._given and re.search(r"[\d_/]", name)
            return word[0].replace(name, self._of(name)[0], 1) if is_ours else word[0]

        return re.sub(r"\S+", translate, sentence)

    def _of(self, name: str) -> list[str]:
        return [story.name for story in self._lineage.stories_named(name)] or [name]


def tell_stories(
    lineage: Lineage,
    steps: Sequence[StepReport],
    steps_of: Mapping[str | None, list[int]],
    drawn_at: Mapping[str | None, int],
    misses: Sequence[NearMiss],
) -> list[NodeReport]:
    """`steps_of` and `drawn_at` go by the names that operators have after rewriting."""
    missed: dict[str, list[int]] = {}
    for position, miss in enumerate(misses):
        for name in miss.nodes:
            missed.setdefault(name, []).append(position)
    reports = []
    for story in lineage.stories:
        heirs: list[ir.Node] = [node for heir in story.heirs for node in operators_in(lineage.model, heir)]
        own = list(dict.fromkeys(step for node in heirs for step in steps_of.get(node.name, ())))
        own.sort(key=lambda at: (-steps[at].flops, -steps[at].bytes))
        drawn = [node.name for node in heirs if node.name in drawn_at]
        drawn.sort(key=lambda name: own[:1] != steps_of.get(name, [])[:1])
        near = missed.get(story.name, [])
        fate = "runs" if own else "folded" if heirs or story.events[-1].kind == "folded" else "removed"
        text = _tell(story, [steps[at] for at in own], [misses[at] for at in near])
        places = [drawn_at[name] for name in drawn]
        reports.append(NodeReport(story.name, story.operator, fate, text, own, places, near, story.replaces))
    return reports


def _tell(story: Story, steps: Sequence[StepReport], misses: Sequence[NearMiss]) -> str:
    parts = [event.text if event.text == "is a constant" else f"{event.text} ({event.by})" for event in story.events]
    if steps:
        parts.append(_where(steps[0]) + (f", and in {len(steps) - 1} more" if len(steps) > 1 else ""))
    elif story.heirs:
        parts.append("is a constant")
    parts += [f"not fused by {miss.property}: {miss.reason}" for miss in misses]
    if steps and not misses and steps[0].property is None and steps[0].kernel not in FREE_KERNELS:
        parts.append("no fusion's pattern fits it and its neighbours")
    return "; ".join(dict.fromkeys(parts))


def _where(step: StepReport) -> str:
    if step.kernel == "views":
        return "runs as a view, in the step that holds them all"
    if step.kernel == "shape arithmetic":
        return "is evaluated once for each input shape, in the step of the shape arithmetic"
    grouped = f", grouped by {step.property}" if step.property else ""
    return f"runs in step {step.name} ({step.kernel}{grouped})"
