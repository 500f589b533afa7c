"""The accuracy guard: ranks layers by the harm they do, and keeps the worst in float32 until a bound holds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.quantization.observing import Observer
from graphweld.quantization.options import Options
from graphweld.quantization.plan import Plan
from graphweld.quantization.rewriting import Rewriter, append_node
from graphweld.quantization.samples import Samples
from graphweld.quantization.table import Table

Outputs = Mapping[str, np.ndarray]
Metric = Callable[[Outputs, Outputs], float]

# Ranking runs the model once for each layer and sample, so it takes few samples.
_RANKING_SAMPLES = 3


def cosine_loss(expected: Outputs, actual: Outputs) -> float:
    """Return 1 - cosine for the worst output. For outputs that are not floats, it is the share that differs."""
    return max((_loss(np.asarray(expected[name]), np.asarray(actual[name])) for name in _tensors(expected)), default=0)


def _tensors(outputs: Outputs) -> list[str]:
    return [name for name, output in outputs.items() if isinstance(output, np.ndarray)]


def _loss(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape:
        return 1.0
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    finite = np.isfinite(expected)
    wanted, got = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    if np.array_equal(wanted, got):
        return 0.0
    norms = np.linalg.norm(wanted) * np.linalg.norm(got)
    if not 0 < norms < math.inf:
        return 1.0
    if wanted.size == 1:  # the cosine of two numbers sees only their signs; this is what it gives for noise that large
        return float(min((got[0] / wanted[0] - 1) ** 2 / 2, 1))
    return max(float(1 - wanted @ got / norms), 0.0)


@dataclass
class Guard:
    """`reference` runs the float model."""

    max_error: float
    metric: Metric | None
    held_out: Samples
    reference: Observer
    threads: int | None

    def measure(self, model: ir.Model, stage: str) -> float:
        """Return the loss of the worst held-out sample, or the mean of the user's metric, which may be 0 or 1."""
        total = worst = count = 0.0
        with Observer(model, threads=self.threads) as observer:
            for label, feeds in self.held_out.read(stage):
                error = self._score(self.reference.run(label, feeds), observer.run(label, feeds))
                total, worst, count = total + error, max(worst, error), count + 1
        return worst if self.metric is None else total / count

    def _score(self, expected: Outputs, actual: Outputs) -> float:
        if self.metric is None:
            return cosine_loss(expected, actual)
        score = self.metric(expected, actual)
        try:
            return math.inf if math.isnan(score) else float(score)
        except TypeError as error:
            raise GraphweldError(f"metric must return a number, not {score!r}") from error

    def rank(self, model: ir.Model, plan: Plan, table: Table | None, options: Options, samples: Samples) -> list[str]:
        """Return the names of the plan's layers, most harmful first. This spoils the model and the plan."""
        nodes = [*plan.embeddings, *(layer.node for layer in plan.layers)]
        names = [node.name or "" for node in nodes]
        switch = _make_switchable(model, plan, nodes, Rewriter(model, table, options))
        harm = np.zeros((len(nodes), 2))
        with Observer(model, threads=self.threads) as observer:
            for label, feeds in samples.read("ranking layers", _RANKING_SAMPLES):
                expected = self.reference.run(label, feeds)
                for index in range(len(nodes)):
                    actual = observer.run(label, {**feeds, switch: np.array(index, np.int64)})
                    # A metric such as accuracy ties most layers, so the cosine settles their order.
                    harm[index] += (self._score(expected, actual), cosine_loss(expected, actual))
        return [names[index] for index in np.lexsort(-harm.T[::-1])]

    def fewest_to_keep(self, ranked: Sequence[str], build: Callable[[Sequence[str]], ir.Model]) -> tuple[int, float]:
        """Bisect for how many of the ranked layers must stay in float32, given that none is too few."""
        too_few, enough, error = 0, len(ranked), None
        while enough - too_few > 1:
            count = (too_few + enough) // 2
            measured = self.measure(build(ranked[:count]), f"checking with {count} layers in f32")
            if measured <= self.max_error:
                enough, error = count, measured
            else:
                too_few = count
        if error is None:
            error = self.measure(build(ranked), "checking in f32")
            if self.metric is not None and error > self.max_error:
                raise GraphweldError(f"max_error={self.max_error:g} cannot hold: the metric gives {error:g} in f32")
        return enough, error


def _make_switchable(model: ir.Model, plan: Plan, nodes: Sequence[ir.Node], rewriter: Rewriter) -> str:
    """Add an input that picks the one node to run quantized, so that a single compiled model ranks them all."""
    editor = rewriter.editor
    name = editor.value_names.fresh("quantized_layer")
    switch = ir.Value(name=name, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    model.graph.inputs.append(switch)
    twins = [editor.before(node).repeat(node)[0] for node in nodes]
    for site in plan.sites.values():
        site.carriers.clear()
    rewriter.round_activations(plan)
    for index, (node, twin) in enumerate(zip(nodes, twins, strict=True)):
        chosen = editor.before(node).op("Equal", switch, index, name=f"{name}_chosen")
        append_node(editor, node, f"{name}_choice", "Where", [chosen, node.outputs[0], twin])
    rewriter.quantize_constants(plan)
    remove_dead_nodes(model.graph)
    return name
