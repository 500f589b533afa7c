"""Times the candidate kernels of a layer, with the caches as the rest of the model would leave them."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.kernel import Kernel, Planner, operators_of
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape, Tensor
from graphweld.operators.op import Op
from graphweld.runtime.regions.members import Member, Role
from graphweld.runtime.regions.segment import Segment
from graphweld.system.caching import cached_property

# Moving this much empties the last-level cache that a core can reach.
_MOST_COLD_BYTES = 48 << 20
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 25, 0.2


class _LeadIn(Kernel):
    """Stands for the layers before: it pushes the weights out of the caches, and writes the inputs afresh."""

    def __init__(self, sources: Mapping[Value, Value], order: Shape, ballast: np.ndarray) -> None:
        self._sources, self._order, self._ballast = sources, order, Tensor.of_constant(ballast)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        planner.copy(self._ballast, planner.allocate(self._ballast.shape, self._ballast.dtype))
        inputs = {}
        for value, source in self._sources.items():
            tensor = planner.tensor(source)
            # An image of a few channels is most likely the model's input, which comes in planes.
            is_activation = len(tensor.shape) == len(self._order) > 1 and tensor.shape[1] > 4
            inputs[value] = planner.allocate(tensor.shape, tensor.dtype, self._order if is_activation else None)
            planner.copy(tensor, inputs[value])
        return inputs


class LayerRace:
    def __init__(self, nodes: Sequence[Node], store: Store) -> None:
        reads = {value for node in nodes for item in operators_of(node) for value in item.inputs if value is not None}
        weights = sum(value.constant.nbytes for value in reads if value.constant is not None)
        self.cold_bytes, self._store = min(weights, _MOST_COLD_BYTES), store

    @cached_property
    def _ballast(self) -> np.ndarray:
        """Copying it touches twice its size."""
        return np.ones(self.cold_bytes // 8 + 1, np.float32)

    def seconds(self, node: Node, kernels: Sequence[Kernel], shapes: Mapping[Value, Shape], order: Shape) -> np.ndarray:
        """The kernels take turns, so that a busy moment of the machine slows them all."""
        sources = {value: Value(value.name, value.dtype) for value in shapes}
        before = Node(node.name, Op("Identity", 21), tuple(sources.values()), tuple(sources))
        lead_in = _LeadIn(sources, order, self._ballast)
        store, random = Store(self._store.threads), np.random.default_rng(0)
        arrays = [(random.random(shape, np.float32) + 0.5).astype(value.dtype) for value, shape in shapes.items()]

        def segment(kernel: Kernel) -> Segment:
            members = [Member(item, Role.NATIVE, None, kernel=how) for item, how in ((before, lead_in), (node, kernel))]
            return Segment(members, (), store, keeps_arena=True, keeps_plans=True)

        segments = [segment(kernel) for kernel in kernels]
        for entrant in segments * 2:  # the first pass plans, and the second touches the arena at its full size
            entrant.run(arrays)
        rounds: list[list[float]] = []
        end = time.perf_counter() + _SECONDS
        while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < end):
            rounds.append([entrant.profile(arrays)[1][1] for entrant in segments])
        return np.array(rounds)
