"""3x3 convolutions with a quarter, or four ninths, of the multiplications."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphweld.kernels.formulas.expression import Expression
from graphweld.kernels.kernel import Kernel, NotApplicable, Planner, Word
from graphweld.kernels.memory import CACHE_LINE, divide_up, round_up
from graphweld.kernels.microkernels.formats import BFLOAT16_PAIRS
from graphweld.kernels.microkernels.microkernel import Microkernel
from graphweld.kernels.microkernels.table import float32_microkernel
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.products.convolution import ConvLayer
from graphweld.kernels.products.multiplier import odd_pitch
from graphweld.kernels.products.panels import Panels
from graphweld.kernels.products.rows import pack_rows
from graphweld.kernels.products.tiles import TILE_ROWS, WORD, tile_routines
from graphweld.kernels.products.weights import float_microkernel, pack_weights
from graphweld.kernels.products.winograd_tiles import (
    Tiling,
    convolve_directly,
    convolve_tiles,
    transform_inputs,
    transform_outputs,
)
from graphweld.kernels.products.winograd_transforms import weight_transform
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor
from graphweld.operators.windows import Window

_FEWEST_CHANNELS = 32
# What a core reads from memory in a cycle, and what transforming a vector at one position costs.
_BYTES_PER_CYCLE, _TRANSFORM_CYCLES = 4.0, 8
# An image whose size the model leaves open is taken to have this many values, as in the middle of a ResNet.
_USUAL_VALUES = 200_000
# Of the second-level cache, for a block's transformed tiles and sums.
_BLOCK_SHARE = 25 / 64
# With fewer tiles than this in a block, reading the weights cannot keep up.
_LEAST_TILES = 24


def _microkernel(layer: ConvLayer, store: Store, side: int) -> Microkernel:
    """F(4x4) magnifies rounding errors too much for bfloat16. Balancing the tiles cost more than pairing gained."""
    direct = float_microkernel(store, layer.group_channels * 9, layer.filters)
    # `convolve_directly` reads bfloat16 only in pairs.
    return (
        direct if side == 1 or (side == 2 and direct.weights == BFLOAT16_PAIRS) else float32_microkernel(store.machine)
    )


def _best_side(layer: ConvLayer, store: Store) -> int:
    """The side of the output tile that a cost model favours, or 1 for a plain convolution."""
    channels, filters = layer.group_channels, layer.filters
    shape = layer.anchor.outputs[0] and layer.anchor.outputs[0].shape
    usual = max(7, math.isqrt(_USUAL_VALUES // max(channels, filters)))
    batch, _, *sizes = shape if shape and len(shape) == 4 else (1, filters, usual, usual)

    def cycles(side: int) -> float:
        tiles = math.prod(divide_up(size if isinstance(size, int) else usual, side) for size in sizes)
        positions, kernel = (side + 2) ** 2, _microkernel(layer, store, side)
        rows = positions * tiles * (batch if isinstance(batch, int) else 1)
        fetching = positions * kernel.words(channels) * filters * WORD / _BYTES_PER_CYCLE
        transforms = rows * (channels + filters) / store.machine.lanes * _TRANSFORM_CYCLES * (side > 1)
        return max(kernel.cycles(store.machine, rows, channels, filters), fetching) + transforms

    return min((1, 2, 4), key=cycles)


def fills_vectors(store: Store, *counts: int) -> bool:
    return all(count >= _FEWEST_CHANNELS and count % store.machine.lanes == 0 for count in counts)


def _gains(weights: np.ndarray) -> np.ndarray:
    """Each channel's share of the filters' squares, so that large values with small weights hide no outlier."""
    weights = np.asarray(weights, np.float32)
    squares = np.einsum("fcyx,fcyx->fc", weights, weights)
    with np.errstate(all="ignore"):
        return np.nansum(squares / squares.sum(1, keepdims=True), 0)


class Winograd(Kernel):
    def __init__(self, node: Node, store: Store) -> None:
        self._layer = layer = ConvLayer(node)
        channels, filters = layer.group_channels, layer.filters
        is_plain = layer.groups == 1 and layer.is_unit("strides") and layer.is_unit("dilations")
        if "winograd" in store.disabled:
            raise NotApplicable("winograd is disabled")
        if layer.data.scale or layer.kernel != (3, 3) or not is_plain:
            raise NotApplicable("it is not a plain 3x3 float convolution of stride 1")
        if not fills_vectors(store, channels, filters):
            raise NotApplicable("its channels or filters are too few, or do not fill whole vectors")
        side = store.choice.side or _best_side(layer, store)
        if side == 1:
            raise NotApplicable("the direct convolution is faster")
        shape = ((side + 2) ** 2, channels, filters)

        def transformed() -> np.ndarray:
            taps = np.asarray(layer.weights.read(), np.float32).reshape(-1, 9)
            return (weight_transform(side) @ taps.T).reshape(-1, filters, channels).transpose(0, 2, 1)

        weights = pack_weights(
            store, (layer.weights, "winograd", side), shape, transformed, _microkernel(layer, store, side)
        )
        gains = store.keep((layer.weights, "gains"), lambda: {"gains": _gains(layer.weights.read())})["gains"]
        layer.weights.let_go()
        self._formula = layer.epilogue(2)
        self._values, self._gains = Tensor.of_constant(weights.values), Tensor.of_constant(gains)
        self._tiles = TiledConvolution(store, side, weights.kernel, channels, weights.panels, self._formula.expression)
        self.name = f"winograd F({side}x{side}) {weights.kernel.name}"

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer = self._layer
        data, window = layer.input(planner)
        table, output = self._formula.epilogue(
            planner, (data.shape[0], layer.filters, *window.output_shape), layer.order
        )
        self._tiles.plan(planner, data, window, self._values, self._gains, table, output)
        return {self._formula.outputs[0]: output}


class TiledConvolution:
    """Convolves with weights that are transformed and in panels already."""

    def __init__(
        self, store: Store, side: int, kernel: Microkernel, channels: int, panels: Panels, epilogue: Expression
    ) -> None:
        self._side, self._kernel, self._channels, self._panels = side, kernel, channels, panels
        self._machine, self._choice = store.machine, store.choice
        self._convolve = store.routine(convolve_tiles, side, kernel)
        self._tiling = functools.partial(
            Tiling,
            channels=channels,
            depth=kernel.words(channels),
            panels=panels.number,
            narrow=panels.narrow,
            wide=panels.wide,
            zeros=Tensor.of_constant(np.zeros(channels, np.float32)),
            forward=store.routine(transform_inputs, side),
            narrow_rows=store.routine(pack_rows, kernel, "float32", None) if kernel.rounds_to_bfloat16 else 0,
            backward=store.routine(transform_outputs, side, epilogue),
            direct=store.routine(convolve_directly, side, kernel.rounds_to_bfloat16),
            multiply=tile_routines(store, kernel, panels.widths),
        )

    def plan(
        self,
        planner: Planner,
        data: Tensor,
        window: Window,
        weights: Tensor,
        gains: Tensor,
        table: Sequence[Word],
        output: Tensor,
    ) -> None:
        shape, lanes = output.shape, self._machine.lanes
        down, across = (divide_up(size, self._side) for size in window.output_shape)
        tiles, positions = shape[0] * down * across, (self._side + 2) ** 2
        words = self._kernel.words(self._channels)
        pitch = odd_pitch(WORD * (self._channels + lanes))
        panel_pitch = (self._panels.narrow + (self._panels.wide > 0)) * lanes * WORD
        block_tiles, parts = self._split(planner.threads, tiles, positions * (words * WORD + panel_pitch))
        plane, sums_plane = odd_pitch(block_tiles * pitch), odd_pitch(block_tiles * panel_pitch)
        sums_at = CACHE_LINE + positions * plane
        flags_at = sums_at + positions * sums_plane
        job = self._tiling(
            weights=weights,
            gains=gains,
            image=data,
            image_stride=data.strides[0],
            row_stride=data.strides[2],
            pixel_stride=data.strides[3],
            height=data.shape[2],
            width=data.shape[3],
            top=window.pads_begin[0],
            left=window.pads_begin[1],
            out_height=shape[2],
            out_width=shape[3],
            tiles_down=down,
            tiles_across=across,
            tiles=tiles,
            block_tiles=block_tiles,
            parts=parts,
            pitch=pitch,
            plane=plane,
            sums_plane=sums_plane,
            sums_at=sums_at,
            flags_at=flags_at,
            epilogue=table,
        )
        cycles = self._kernel.cycles(self._machine, tiles * positions, self._channels + 16, shape[1])
        tasks, scratch = divide_up(tiles, block_tiles) * parts, flags_at + round_up(block_tiles, CACHE_LINE)
        planner.call(job.call(self._convolve, cycles=cycles, tasks=tasks, scratch=scratch, writes=[output]))

    def _split(self, threads: int, tiles: int, tile_bytes: int) -> tuple[int, int]:
        """The tiles in a block, and how many tasks share its panels. Every block reads all the weights."""
        cached = int(_BLOCK_SHARE * self._machine.caches.second) // tile_bytes
        blocks = divide_up(tiles, max(cached, 2 * _LEAST_TILES - TILE_ROWS))
        if tiles >= threads * _LEAST_TILES:
            blocks = round_up(blocks, threads)
        elif threads > 2 * blocks:  # all that share a block transform its tiles, so more than two would mostly do that
            blocks = max(blocks, min(threads // 2, tiles // (2 * TILE_ROWS)))
        block_tiles = divide_up(tiles, self._choice.blocks(blocks))
        if blocks > 4 * threads:
            block_tiles = round_up(block_tiles, TILE_ROWS)
        return block_tiles, self._panels.number if threads > 1 and blocks < 4 * threads else 1
