"""Convolutions with few weights, as at the start of a network, where the pixels are many and the channels few."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.kernel import Kernel, NotApplicable, Planner, Word, task_count
from graphweld.kernels.machine import Machine
from graphweld.kernels.memory import divide_up, round_up
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import ConvLayer
from graphweld.kernels.products.dense import as_rows
from graphweld.kernels.products.tiles import WORD
from graphweld.kernels.spatial.depthwise import strip_length
from graphweld.kernels.spatial.small_products import (
    Blocks,
    SmallProduct,
    TileShape,
    multiply_blocks,
    multiply_rows,
)
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tensors import Tensor

# With more, paired products are faster.
_MOST_WEIGHTS = 8192
# The rows that all panels read take this share of the first-level cache.
_BLOCK_SHARE = 3 / 8
# Of 16 registers. A multiply-add that is fused needs no temporary, which leaves room for three vectors of weights.
_SUMS = 12


class Direct(Kernel):
    """Packs the weights and compiles the product. The terms of a row are in the order: tap, channel."""

    def __init__(self, layer: ConvLayer, store: Store, has_offsets: bool) -> None:
        self.layer, self.depth = layer, layer.group_channels * math.prod(layer.kernel)
        machine, self._lanes = store.machine, store.machine.lanes
        width = _panel_width(layer.filters, machine)
        rows = strip_length(layer) if machine.registers > 16 else min(6, _SUMS * machine.lanes // width)
        self.tile = TileShape(rows, width, layer.filters < width, has_offsets)
        self._weights = Tensor.of_constant(store.keep((layer.weights, "direct"), lambda: self._pack(store))["values"])
        layer.weights.let_go()
        self.formula = layer.epilogue(len(layer.kernel))
        self.routine = store.routine(multiply_rows, self.tile, self.formula.expression)

    def _pack(self, store: Store) -> Arrays:
        layer, width = self.layer, self.tile.width
        matrix = layer.weights.read().transpose(layer.order).reshape(layer.filters, self.depth)
        values = store.zeros((divide_up(layer.filters, width), self.depth, width), np.float32)
        for number, panel in enumerate(values):
            first = max(min(number * width, layer.filters - width), 0)
            panel[:, : layer.filters] = matrix[first : first + width].T
        return {"values": values}

    def record(self, pitch: int, epilogue: Sequence[Word], offsets: Tensor | None = None) -> list[Word]:
        """What `routine` reads."""
        return SmallProduct(
            pitch=pitch,
            offsets=offsets,
            depth=self.depth,
            weights=self._weights,
            columns=self.layer.filters,
            epilogue=epilogue,
        ).words()

    def cycles(self, pixels: int) -> float:
        return pixels * (self.depth + 3) * self.layer.filters / self._lanes


def _panel_width(columns: int, machine: Machine) -> int:
    """Each panel costs a little beyond its own width, for loading the inputs again."""
    vectors = 3 if machine.registers > 16 or machine.has("fma") else 2
    grain, widest = min(machine.lanes, 8), machine.lanes * vectors
    return min(range(grain, widest + 1, grain), key=lambda width: divide_up(columns, width) * (width + grain / 2))


def is_small(layer: ConvLayer, most_weights: int) -> bool:
    weights = layer.filters * layer.group_channels * math.prod(layer.kernel)
    return layer.groups == 1 and layer.data.scale is None and weights <= most_weights


class Pointwise(Direct):
    name = "pointwise convolution f32"

    def __init__(self, node: Node, store: Store, most_weights: int = 0) -> None:
        """A caller that gains more from this kernel than its speed gives its own limit on the weights."""
        layer = ConvLayer(node)
        is_pointwise = (
            set(layer.kernel) == {1} and layer.is_unit("strides") and not any(layer.attributes.get("pads", ()))
        )
        if not is_pointwise or not is_small(layer, most_weights or _MOST_WEIGHTS):
            raise NotApplicable("it is not a plain 1x1 float convolution with few weights")
        if not most_weights and layer.microkernel(store, layer.group_channels, layer.filters).rounds_to_bfloat16:
            raise NotApplicable("the bfloat16 product is faster")
        super().__init__(layer, store, has_offsets=False)
        self._blocks = store.routine(multiply_blocks)
        self._block_bytes = int(_BLOCK_SHARE * store.machine.caches.first)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer = self.layer
        data, _ = layer.input(planner)
        table, output = self.formula.epilogue(planner, (data.shape[0], layer.filters, *data.shape[2:]), layer.order)
        (data, pitch), rows = as_rows(planner, data.transposed(layer.order)), output.size // layer.filters
        cycles, tiles = self.cycles(rows), divide_up(rows, self.tile.rows)
        most = max(tiles // 6, min(tiles, planner.threads))
        task_rows = divide_up(tiles, task_count(planner.threads, cycles, most)) * self.tile.rows
        block_rows = round_up(self._block_bytes // (WORD * self.depth) + 1, self.tile.rows)
        job = Blocks(
            routine=self.routine,
            left=data,
            output=output,
            rows=rows,
            task_rows=task_rows,
            block_rows=block_rows,
            product=self.record(pitch, table),
        )
        planner.call(job.call(self._blocks, cycles=cycles, tasks=divide_up(rows, task_rows)))
        return {self.formula.outputs[0]: output}
