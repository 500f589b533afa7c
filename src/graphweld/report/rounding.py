"""Tells a wrong step from a model that magnifies rounding.

The unfused model is run so that each of its parts reads the optimized model's values, and not its own. An error then
stays in the step that made it, and does not grow on its way through the rest.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.copying import copy_model
from graphweld.graph.names import Names
from graphweld.graph.queries import captured_values, defined_values, graphs_within
from graphweld.report.difference import difference

Arrays = Mapping[str, Any]
Run = Callable[[ir.Model, Arrays], Arrays]

# What a sum of many float32 terms is commonly off by.
_JITTER = 1e-6
_JITTERED_RUNS = 2
# A step is wrong if it is off by this many times what such a change to its inputs does.
_MARGIN = 10
_ROUNDING = 1e-7
_NOTABLE_GROWTH = 10
_MOST_MAGNIFIERS = 3


@dataclass(frozen=True)
class Magnifier:
    """A node whose inputs differ by `before` between the two models, and whose result differs by `after`."""

    node: str
    operator: str
    before: float
    after: float


def results_of(model: ir.Model) -> dict[str, ir.Value]:
    """What the nodes of the main graph compute, in order."""
    values = (value for node in model.graph for value in node.outputs)
    return {value.name: value for value in values if value.name and (value.uses() or value.is_graph_output())}


def exposing(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy with these results as its outputs."""
    model = copy_model(model)
    model.graph.outputs[:] = [value for name, value in results_of(model).items() if name in names]
    return model


class StepCheck:
    """`run` runs a model unfused. `expected` has all of that model's results, and `actual` some of the other's."""

    def __init__(self, model: ir.Model, run: Run, feeds: Arrays, expected: Arrays, actual: Arrays) -> None:
        self._run, self._feeds, self._expected = run, feeds, expected
        # A rewrite may rightly give an inner value another shape or type.
        self._actual = {name: array for name, array in actual.items() if _is_like(array, expected.get(name))}
        self._whole, self._cut = model, exposing(model, expected)
        self._inputs = _cut_at(self._cut, self._actual)
        self._local = self._run_on(lambda array: array)
        self.gaps = {name: _gap(array, self._local[name]) for name, array in self._actual.items()}

    def first_wrong(self, tolerance: float) -> str | None:
        """The first value that is wrong for its step's inputs, by more than their rounding could explain."""
        suspects = [name for name, gap in self.gaps.items() if gap > tolerance]
        responses = dict.fromkeys(suspects, 0.0)
        for seed in range(_JITTERED_RUNS if suspects else 0):
            jittered = self._run_jittered(seed)
            for name in suspects:
                responses[name] = max(responses[name], _distance(jittered[name], self._local[name]))
        for name in suspects:
            error = _distance(self._actual[name], self._local[name])
            if error == math.inf or not error <= _MARGIN * responses[name] < math.inf:
                return name
        return None

    def magnifiers(self, outputs: Collection[str], tolerance: float) -> list[Magnifier]:
        """In running order, the nodes on the way to these outputs at which the two models part the most."""
        inner = self._run_jittered(0) | self._actual  # the optimized model does not show the values within a step
        gaps = {name: _gap(inner[name], array) for name, array in self._expected.items()}
        needed, found = set(outputs), []
        for node in reversed(self._whole.graph):
            results = [str(value.name) for value in node.outputs if value.name in needed and value.name in gaps]
            if results:
                operands = [str(value.name) for value in (*node.inputs, *captured_values(node)) if value is not None]
                needed.update(operands)
                before = max([_ROUNDING, *(gaps.get(name, 0) for name in operands)])
                found.append(Magnifier(node.name or "", node.op_type, before, max(gaps[name] for name in results)))
        found = [item for item in reversed(found) if item.after > tolerance and item.before < math.inf]
        ranked = sorted(found, key=lambda item: -item.after / item.before)
        chief = [item for item in ranked[:_MOST_MAGNIFIERS] if item.after > _NOTABLE_GROWTH * item.before]
        return [item for item in found if item in chief] or found[:1]

    def _run_on(self, change: Callable[[Any], Any]) -> dict[str, Any]:
        given = {**self._feeds, **{alias: self._actual[name] for name, alias in self._inputs.items()}}
        return dict(self._run(self._cut, {name: change(array) for name, array in given.items()}))

    def _run_jittered(self, seed: int) -> dict[str, Any]:
        random = np.random.default_rng(seed)
        return self._run_on(lambda array: _jittered(array, random))


def _cut_at(model: ir.Model, arrays: Arrays) -> dict[str, str]:
    """Let the readers of these values read new inputs, and return the name of the input for each."""
    names = Names(value.name for graph in graphs_within(model.graph) for value in defined_values(graph))
    inputs = {}
    for name, value in results_of(model).items():
        if name in arrays and value.uses():
            inputs[name] = names.fresh(f"{name}_given")
            kind = ir.TensorType(ir.DataType.from_numpy(arrays[name].dtype))
            model.graph.inputs.append(ir.Value(name=inputs[name], type=kind, shape=ir.Shape(arrays[name].shape)))
            for reader, index in list(value.uses()):
                reader.replace_input_with(index, model.graph.inputs[-1])
    return inputs


def _is_like(first: object, second: object) -> bool:
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray) or first.dtype.kind not in "biuf":
        return False
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def _gap(actual: object, expected: object) -> float:
    return difference({"": actual}, {"": expected}).relative


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """Over all elements, so that one which lies on a threshold does not excuse an error in the rest."""
    if first.shape != second.shape:
        return math.inf
    unequal = (first != second) & ((first == first) | (second == second))
    with np.errstate(all="ignore"):
        distance = float(np.linalg.norm(first[unequal].astype(float) - second[unequal]))
    return distance if math.isfinite(distance) else math.inf


def _jittered(array: Any, random: np.random.Generator) -> Any:
    """Whole numbers stay, since they are mostly masks and indices, which no kernel rounds."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        return array
    with np.errstate(all="ignore"):
        moved = array * (1 + max(_JITTER, np.finfo(array.dtype).eps) * random.standard_normal(array.shape, np.float32))
    return np.where(array == np.round(array), array, moved).astype(array.dtype)
