"""Random graphs whose layers are shared among threads, and that go into and out of 8 bits, against ONNX Runtime.

`GRAPHWELD_TEST_SEEDS=1000` tries more graphs.
"""

import contextlib
import math
import os

import numpy as np
import onnx
import pytest

import graphweld as gw
from tests.peer import run_peer
from tests.random_graphs import RandomGraph, Unsuitable

SEEDS = range(int(os.environ.get("GRAPHWELD_TEST_SEEDS", "20")))
TOLERANCE = 1e-4


class LargeGraph(RandomGraph):
    sizes = (1, 3, 8, 17, 32, 48, 49, 64, 100, 129, 256, 385)
    most_elements = 600_000

    def first_input(self):
        shape = []
        while not 30_000 < math.prod(shape) < 250_000:
            image = [self.pick((1, 7, 14, 23, 56)) for _ in range(self.pick((0, 1, 1, 1, 2)))]
            shape = [self.pick((1, 1, 2, 5, 39)), self.pick((*self.sizes, 2048)), *image, self.pick((7, 30, 57, 385))]
        if self.chance(0.5):
            return self.feed(shape)
        levels = self.rng.integers(0, 256, shape).astype(self.pick((np.uint8, np.int8)))
        name = self.remember(levels)
        self.feeds[name] = levels
        return self.op("DequantizeLinear", name, 0.013, self.zero_point(levels.dtype))

    def zero_point(self, dtype):
        return np.array(self.pick((0, 128, 77, 255))).astype(dtype)

    def add_layer(self):
        if not super().add_layer():
            return False
        values = self.arrays[self.latest]
        if self.chance(0.5):
            scale = float(np.abs(values).max() / self.pick((100, 200, 400))) or 0.1
            coding = self.constant(scale), self.constant(self.zero_point(self.pick((np.uint8, np.int8))))
            levels = self.op("QuantizeLinear", self.latest, *coding)
            with contextlib.suppress(Unsuitable):
                self.latest = self.op("DequantizeLinear", levels, *coding)
        return True

    def op(self, op_type, *inputs, **attributes):
        """A product of 8-bit data mostly gets 8-bit weights."""
        dequantized = [node.output[0] for node in self.nodes if node.op_type == "DequantizeLinear"]
        if op_type in ("Conv", "ConvTranspose", "MatMul") and inputs[0] in dequantized:
            x, weights, *rest = inputs
            if isinstance(weights, np.ndarray) and self.chance(0.8):
                inputs = x, self.quantized(weights, axis=int(op_type != "Conv")), *rest
        if op_type in ("Conv", "ConvTranspose") and isinstance(inputs[1], np.ndarray):
            self.need(inputs[1].size * math.prod(self.shape(inputs[0])) / self.shape(inputs[0])[1] < 1e9)
        return super().op(op_type, *inputs, **attributes)

    def quantized(self, weights, axis):
        dtype, zero = self.pick(((np.int8, 0), (np.int8, 0), (np.uint8, 131)))
        scale = np.abs(weights).max() / 120
        levels = (np.rint(weights / scale) + zero).astype(dtype)
        shape = self.pick(((), weights.shape[axis]))
        scales = np.asarray(scale * self.rng.uniform(0.5, 1, shape), np.float32)
        return super().op("DequantizeLinear", levels, scales, np.full(shape, zero, dtype), axis=axis)


def cut_at_quantizers(model, graph, results):
    """The same graph, but each QuantizeLinear gives what it would round, and its readers get graphweld's levels.

    A level that rounding tipped the other way would otherwise change all that follows.
    """
    cut, feeds = onnx.ModelProto(), dict(graph.feeds)
    cut.CopyFrom(model)
    for node in cut.graph.node:
        if node.op_type == "QuantizeLinear":
            name = node.output[0]
            feeds[name] = results[name]
            cut.graph.input.append(graph.describe(name, graph.shape(name)))
            node.CopyFrom(onnx.helper.make_node("Div", node.input[:2], [f"{name}_unrounded"]))
            (output,) = (output for output in cut.graph.output if output.name == name)
            output.CopyFrom(onnx.ValueInfoProto(name=node.output[0]))
    return cut, feeds


@pytest.mark.parametrize("seed", SEEDS)
def test_keeps_the_answers(seed):
    graph = LargeGraph(seed)
    model = graph.model()
    zero_points = {node.output[0]: node.input[2] for node in graph.nodes if node.op_type == "QuantizeLinear"}
    hidden = sorted(zero_points.keys() - {output.name for output in model.graph.output})
    model.graph.output.extend(graph.describe(name, [None] * graph.arrays[name].ndim) for name in hidden)

    results = gw.compile(model, threads=(2, 3, 1, 5)[seed % 4]).run(graph.feeds)

    for (name, got), right in zip(results.items(), run_peer(*cut_at_quantizers(model, graph, results)), strict=True):
        assert (got.shape, got.dtype) == (right.shape, graph.arrays[name].dtype)
        allowed = TOLERANCE * np.abs(right).max(initial=1)
        if name in zero_points:
            limits = np.iinfo(got.dtype)
            right, allowed = np.clip(right + graph.arrays[zero_points[name]], limits.min, limits.max), allowed + 0.5
        np.testing.assert_allclose(got, right, rtol=0, atol=allowed, err_msg=name)
