"""Runs a few nodes on the generated kernels, and in ONNX Runtime with its optimizations off."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphweld as gw
from tests.operators.oracle import normal, whole
from tests.peer import run_peer

__all__ = ["Net", "normal", "whole"]


class Net:
    """Inputs have symbolic sizes unless `pinned`. Arrays among a node's inputs become constants."""

    def __init__(self, opset=21, pinned=False):
        self.opset, self.pinned, self.nodes, self.constants, self.feeds = opset, pinned, [], [], {}

    def input(self, array):
        name = f"input_{len(self.feeds)}"
        self.feeds[name] = array
        return name

    def channels_last(self, array):
        """An input that reaches its reader as a transposed view."""
        rank = array.ndim
        moved = self.input(np.ascontiguousarray(np.moveaxis(array, 1, -1)))
        return self.add("Transpose", moved, perm=[0, rank - 1, *range(1, rank - 1)])

    def add(self, op_type, *inputs, **attributes):
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"value_{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                array.shape if self.pinned else [f"{name}_{axis}" for axis in range(array.ndim)],
            )
            for name, array in self.feeds.items()
        ]
        output = onnx.ValueInfoProto(name=self.nodes[-1].output[0])
        graph = helper.make_graph(self.nodes, "net", inputs, [output], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def run(self, kernel, threads=2, **settings):
        """Fails unless a step uses `kernel`, and nothing runs on the host."""
        session = gw.compile(self.model(), threads=threads, **settings)
        steps = [step for step in session.placement() if step.kernel != "shape arithmetic"]
        assert any(step.kernel.startswith(kernel) for step in steps), steps
        assert {step.tier for step in steps} == {"generated"}, steps
        with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
            warnings.simplefilter("error")
            patch.setattr("graphweld.runtime.regions.planner._NOTICEABLE", 0)
            (result,) = session.run(self.feeds).values()
        return result

    def expected(self):
        return run_peer(self.model(), self.feeds)[0]

    def check(self, kernel, expected=None, **settings):
        """Rounding to 8 bits may fall the other way on a few ties."""
        got, expected = self.run(kernel, **settings), self.expected() if expected is None else expected
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if got.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * scale)
        else:
            difference = np.abs(got.astype(int) - expected)
            assert difference.max() <= 1
            assert difference.mean() < 0.02
