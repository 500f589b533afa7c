"""Runs a convolution or a dense layer as a oneDNN primitive."""

import contextlib
import math
from collections.abc import Callable, Mapping

import numpy as np

from graphweld.kernels.elementwise import cycles_per_element
from graphweld.kernels.formulas.builder import FLOAT
from graphweld.kernels.formulas.emit import apply_formula
from graphweld.kernels.kernel import Declined, Kernel, Planner
from graphweld.kernels.memory import allocate
from graphweld.kernels.nodes import Value
from graphweld.kernels.onednn.calls import Primitive, execute_primitive
from graphweld.kernels.onednn.conversions import Rounding, Widening, round_to_bfloat16, widen_zero_point
from graphweld.kernels.onednn.epilogue import Pass, PostOps, as_post_ops, finish_rows
from graphweld.kernels.onednn.layers import Geometry, WeightedLayer
from graphweld.kernels.onednn.library import Library, Refused
from graphweld.kernels.onednn.openmp import with_team
from graphweld.kernels.onednn.primitives import (
    BIAS,
    RESULT,
    SCALES,
    SOURCE,
    WEIGHTS,
    ZERO_POINT,
    Description,
    Layout,
    Problem,
    addend_roles,
    reorder,
)
from graphweld.kernels.onednn.self_check import is_sound
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tensors import Tensor
from graphweld.system.caching import cached_property

_NAMES = {"convolution": "convolution", "deconvolution": "transposed convolution", "matmul": "dense"}
_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
_BFLOAT16 = np.dtype(np.uint16)
# Some of oneDNN's kernels hold offsets in bytes in 32 bits.
_MOST_VALUES = 1 << 28


class OneDNN(Kernel):
    """The weights are packed for the layer's usual shape, and other shapes are offered that layout first.

    `substitute` builds the generated kernel, for a shape that oneDNN has no fast code for.
    """

    tier = "onednn"

    def __init__(self, layer: WeightedLayer, store: Store, library: Library, substitute: Callable[[], Kernel]) -> None:
        """Raises `Refused` if oneDNN cannot run the layer at its usual shape."""
        self._layer, self._library, self._build_substitute = layer, library, substitute
        self._threads, self._lanes = library.granted(store.threads), store.machine.lanes
        self._source_type, self._formula = layer.source_type(store), layer.epilogue(len(layer.kernel))
        self.precision = precision = _PRECISIONS[self._source_type]
        # In a deep, strided deconvolution, oneDNN 3.2 applies the bias and the post-ops to partial sums too.
        fuses = layer.operation != "deconvolution"
        post_ops = as_post_ops(self._formula, layer.filters, precision == "int8") if fuses else None
        self._post_ops = post_ops or PostOps()
        problem = self._problem(layer.geometry(layer.usual_input()))
        self._usual = Description(library, problem)
        if not is_sound(library, problem):
            raise Refused("its answers are wrong")
        self._round = store.routine(round_to_bfloat16) if precision == "bf16" else 0
        self._widen = store.routine(widen_zero_point, self._source_type == "uint8") if layer.has_zero_point else 0
        self._packed: dict[str, Tensor] = {}
        self._execute, self._has_pass = store.routine(execute_primitive), post_ops is None
        if self._has_pass:
            self._finish, self._apply = (
                store.routine(finish_rows),
                store.routine(apply_formula, self._formula.expression),
            )
        self.code = self._usual.code
        self.name = f"{_NAMES[layer.operation]} {precision}, oneDNN {self.code}"

    def pack(self, store: Store) -> Arrays:
        """For the store to keep. The layout goes with the values, since another build of oneDNN may want another."""
        layout = self._usual.layouts[WEIGHTS]
        values = self._reordered(layout, store.zeros((layout.size,), np.uint8))
        return {"values": values, "layout": np.frombuffer(layout.spelled().encode(), np.uint8)}

    def adopt(self, kept: Arrays) -> None:
        """Take what `pack` gave, here or in the process that wrote a compiled file."""
        self._packed[kept["layout"].tobytes().decode()] = Tensor.of_constant(kept["values"])

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        layer, data = self._layer, planner.tensor(self._layer.data.stored)
        try:
            geometry = layer.geometry(data.shape)
            problem = self._problem(geometry)
            description = self._describe(problem)
            primitive = Primitive.shared(planner, self._library, problem, description)
        except (Declined, Refused):
            return self._substitute.plan(planner)
        shape = geometry.output
        order = layer.order if layer.kernel else range(len(shape))
        table, output = self._formula.epilogue(planner, shape, order)
        sums = planner.allocate(shape, FLOAT, order) if self._has_pass else output
        tensors = self._source(planner, planner.arranged(data, order))
        tensors[WEIGHTS], tensors[RESULT], fused = self._weights(description.layouts[WEIGHTS]), sums, self._post_ops
        tensors |= {role: vector for role, vector in ((SCALES, fused.scales), (BIAS, fused.bias)) if vector is not None}
        for role, addend in zip(addend_roles(fused.chain), fused.addends, strict=True):
            tensors[role] = planner.arranged(planner.tensor(addend).broadcast(shape), order)
        planner.call(primitive.call(planner, self._execute, tensors, layer.multiply_adds(geometry) / self._lanes))
        if self._has_pass:
            rows = output.size // layer.filters
            cycles = output.size * cycles_per_element(self._formula.expression, self._lanes)
            job = Pass(routine=self._apply, sums=sums, rows=rows, columns=layer.filters, formula=table)
            planner.call(job.call(self._finish, cycles=cycles, threads=planner.threads, writes=[output]))
        return {self._formula.outputs[0]: output}

    def _source(self, planner: Planner, data: Tensor) -> dict[int, Tensor]:
        """The dense input as oneDNN reads it, with its zero point."""
        given, tensors = self._layer.data.zero_tensor(planner), {SOURCE: data}
        if self._round:
            tensors[SOURCE] = planner.allocate((data.size,), _BFLOAT16)
            job = Rounding(source=data, target=tensors[SOURCE], values=data.size)
            planner.call(job.call(self._round, cycles=data.size * 4 / self._lanes, threads=planner.threads))
        if self._widen and (zero := self._layer.data.zero_point) and zero.constant is not None:
            tensors[ZERO_POINT] = planner.constant(np.ravel(zero.constant).astype(np.int32))
        elif self._widen:
            tensors[ZERO_POINT] = planner.allocate((1,), np.dtype(np.int32))
            planner.call(Widening(source=given, target=tensors[ZERO_POINT]).call(self._widen, cycles=1))
        return tensors

    @cached_property
    def _substitute(self) -> Kernel:
        return self._build_substitute()

    def _problem(self, geometry: Geometry) -> Problem:
        layer, fused = self._layer, self._post_ops
        shapes = geometry.source, layer.weights_shape, geometry.result
        if max(map(math.prod, shapes)) > _MOST_VALUES:
            raise Refused("a tensor is too large")
        return Problem(
            layer.operation,
            *shapes,
            order=layer.order,
            window=geometry.window,
            has_bias=fused.bias is not None,
            post_ops=tuple(fused.chain),
            threads=self._threads,
            source_type=self._source_type,
            result_type=fused.result_type,
            has_zero_point=layer.has_zero_point,
            has_scales=fused.scales is not None,
        )

    def _describe(self, problem: Problem) -> Description:
        """Given a layout that its best code does not take at this shape, oneDNN would fall back on slower code."""
        with contextlib.suppress(Refused):
            description = Description(self._library, problem, self._usual.layouts[WEIGHTS])
            if description.code == self._usual.code:
                return description
        return Description(self._library, problem)

    def _weights(self, layout: Layout) -> Tensor:
        """oneDNN has only a few layouts for a layer, so all shapes together add few copies, and mostly none."""
        key = layout.spelled()
        if key not in self._packed:
            self._packed.setdefault(key, Tensor.of_constant(self._reordered(layout, allocate(layout.size))))
        return self._packed[key]

    def _reordered(self, layout: Layout, target: np.ndarray) -> np.ndarray:
        with_team(lambda: reorder(self._library, self._layer.read_weights(), layout, target, self._threads))
        self._layer.weights.let_go()
        return target
