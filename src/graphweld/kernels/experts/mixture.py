"""The kernel. Its plan is the same whichever experts are chosen."""

import math
from collections.abc import Mapping

import numpy as np

from graphweld.kernels.experts.mixing import Activating, Mixing, activate, mix_results
from graphweld.kernels.experts.product import GroupedProduct
from graphweld.kernels.experts.routing import (
    Choosing,
    Run,
    Sorting,
    Spreading,
    choose_experts,
    sort_routes,
    spread_tokens,
)
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.kernel import Declined, Kernel, Planner, input_at, require_float32, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.dense import INT8_LEVEL
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.microsoft.experts import INTERLEAVED, ROUTER_WEIGHTS, Projection, read_mixture

_INDEX = np.dtype(np.int64)


def _bias_of(projection: Projection) -> np.ndarray:
    return np.zeros(projection.weights.shape[:2], FLOAT) if projection.bias is None else projection.bias


def _pitch(rows: Tensor) -> int:
    return rows.strides[0] // FLOAT.itemsize


class MixtureOfExperts(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self._tokens, self._logits = required(input_at(node, 0)), required(input_at(node, 1))
        self._shares, self._output = input_at(node, ROUTER_WEIGHTS), required(node.outputs[0])
        require_float32(self._tokens, self._logits, self._shares)
        for value in filter(None, node.inputs[2:ROUTER_WEIGHTS]):
            if value.constant is None:
                raise Declined(f"{value.name} is not a constant")
        arrays = [None if value is None else value.constant for value in node.inputs[:ROUTER_WEIGHTS]]
        self._mixture = mixture = read_mixture(node.op, arrays, self._shares is not None)
        in_8_bits = node.op.attributes.get("accuracy_level") == INT8_LEVEL
        self._first = GroupedProduct(node, store, "fc1", mixture.first, in_8_bits)
        self._second = GroupedProduct(node, store, "fc2", mixture.second, in_8_bits)
        self._third = mixture.third and GroupedProduct(node, store, "fc3", mixture.third, in_8_bits)
        inner = [_bias_of(projection) for projection in (mixture.first, mixture.third) if projection is not None]
        biases = [*(mixture.halves(inner[0]) if mixture.fusion else inner), _bias_of(mixture.second)]
        self._biases = [Tensor.of_constant(np.ascontiguousarray(bias, FLOAT)) for bias in biases]
        self._choose, self._sort, self._spread, self._mix = map(
            store.routine, (choose_experts, sort_routes, spread_tokens, mix_results)
        )
        self._activate = store.routine(activate, mixture.activation, len(biases) == 3, mixture.fusion == INTERLEAVED)
        self.name = f"experts {self._first.kernel.name}"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        mixture, x, threads = self._mixture, planner.dense(self._tokens), planner.threads
        tokens, width, count = math.prod(x.shape[:-1]), mixture.first.depth, mixture.chosen
        chosen, shares, places, runs = self._route(planner, x, tokens)
        rows = planner.allocate((tokens * count, width), FLOAT)
        spreading = Spreading(tokens=x, width=width, count=count, places=places, routes=tokens * count, rows=rows)
        planner.call(spreading.call(self._spread, cycles=rows.size // 4, threads=threads))

        gates, inner = self._first.plan(planner, rows, runs, tokens), mixture.second.depth
        factors = self._third.plan(planner, rows, runs, tokens) if self._third else gates
        hidden = planner.allocate((tokens * count, inner), FLOAT)
        activating = Activating(
            gates=gates,
            gate_pitch=_pitch(gates),
            gate_bias=self._biases[0],
            factors=factors.narrowed(1, inner, inner) if mixture.fusion else factors,
            factor_pitch=_pitch(factors),
            factor_bias=self._biases[-2],
            width=inner,
            alpha=mixture.alpha,
            beta=mixture.beta,
            limit=mixture.limit,
            chosen=chosen,
            places=places,
            routes=tokens * count,
            out=hidden,
        )
        planner.call(activating.call(self._activate, cycles=hidden.size * 2, threads=threads))

        results, output = self._second.plan(planner, hidden, runs, tokens), planner.allocate(x.shape, FLOAT)
        mixing = Mixing(
            results=results,
            pitch=_pitch(results),
            bias=self._biases[-1],
            width=width,
            count=count,
            chosen=chosen,
            places=places,
            shares=shares,
            tokens=tokens,
            out=output,
        )
        planner.call(mixing.call(self._mix, cycles=rows.size // 2, threads=threads))
        return {self._output: output}

    def _route(self, planner: Planner, x: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each route its expert, its share and its sorted row, and then the runs."""
        mixture, logits = self._mixture, planner.dense(self._logits)
        given = None if self._shares is None else planner.dense(self._shares)
        mixture.check_fit(x.shape, logits.shape, logits.shape if given is None else given.shape)
        routes, experts = tokens * mixture.chosen, mixture.experts
        chosen, shares, places = (planner.allocate((routes,), dtype) for dtype in (_INDEX, FLOAT, _INDEX))
        runs = planner.allocate((min(routes, experts), Run.word_count()), _INDEX)
        choosing = Choosing(
            logits=logits,
            given_shares=given,
            experts=experts,
            count=mixture.chosen,
            normalizes=int(mixture.normalizes),
            tokens=tokens,
            chosen=chosen,
            shares=shares,
        )
        planner.call(choosing.call(self._choose, cycles=routes * (3 * experts + 30), threads=planner.threads))
        sorting = Sorting(
            chosen=chosen, routes=routes, experts=experts, most_runs=runs.shape[0], runs=runs, places=places
        )
        planner.call(sorting.call(self._sort, cycles=10 * (routes + experts), scratch=_INDEX.itemsize * experts))
        return chosen, shares, places, runs
