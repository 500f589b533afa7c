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
from graphweld.kernels.onednn.epilogue import Pass, PostOps, as_post_ops, finish_rows
from graphweld.kernels.onednn.layers import Geometry, WeightedLayer
from graphweld.kernels.onednn.library import Library, Refused
from graphweld.kernels.onednn.openmp import with_team
from graphweld.kernels.onednn.primitives import (
    BIAS,
    RESULT,
    SOURCE,
    WEIGHTS,
    Description,
    Layout,
    Problem,
    addend_roles,
    reorder,
)
from graphweld.kernels.store import Arrays, Store
from graphweld.kernels.tensors import Tensor
from graphweld.system.caching import cached_property

_NAMES = {"convolution": "convolution", "deconvolution": "transposed convolution", "matmul": "dense"}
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
        self._formula = layer.epilogue(len(layer.kernel))
        # In a deep, strided deconvolution, oneDNN 3.2 applies the bias and the post-ops to partial sums too.
        post_ops = None if layer.operation == "deconvolution" else as_post_ops(self._formula, layer.filters)
        self._post_ops = post_ops or PostOps()
        self._usual = Description(library, self._problem(layer.geometry(layer.usual_input())))
        self._packed: dict[str, Tensor] = {}
        self._execute, self._has_pass = store.routine(execute_primitive), post_ops is None
        if self._has_pass:
            self._finish, self._apply = (
                store.routine(finish_rows),
                store.routine(apply_formula, self._formula.expression),
            )
        self.is_direct = "gemm:" not in self._usual.code  # the other kind unfolds the image first, and is slow
        self.name = f"{_NAMES[layer.operation]} f32, oneDNN {self._usual.code}"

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
        tensors = {SOURCE: planner.arranged(data, order), RESULT: sums}
        tensors[WEIGHTS] = self._weights(description.layouts[WEIGHTS])
        bias, chain, addends = self._post_ops
        if bias is not None:
            tensors[BIAS] = bias
        for role, addend in zip(addend_roles(chain), addends, strict=True):
            tensors[role] = planner.arranged(planner.tensor(addend).broadcast(shape), order)
        planner.call(primitive.call(planner, self._execute, tensors, layer.multiply_adds(geometry) / self._lanes))
        if self._has_pass:
            rows = output.size // layer.filters
            cycles = output.size * cycles_per_element(self._formula.expression, self._lanes)
            job = Pass(routine=self._apply, sums=sums, rows=rows, columns=layer.filters, formula=table)
            planner.call(job.call(self._finish, cycles=cycles, threads=planner.threads, writes=[output]))
        return {self._formula.outputs[0]: output}

    @cached_property
    def _substitute(self) -> Kernel:
        return self._build_substitute()

    def _problem(self, geometry: Geometry) -> Problem:
        layer, (bias, chain, _) = self._layer, self._post_ops
        shapes = geometry.source, layer.weights_shape, geometry.result
        if max(map(math.prod, shapes)) > _MOST_VALUES:
            raise Refused("a tensor is too large")
        return Problem(layer.operation, *shapes, layer.order, geometry.window, bias is not None, chain, self._threads)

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
