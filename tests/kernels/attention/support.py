from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import helper

import graphweld as gw
from graphweld.runtime.regions.planner import SegmentPlanner
from tests.kernels.support import assert_close, kernels_of
from tests.peer import run_peer

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.standard_normal(shape).astype(np.float32)


def one_operator(name, inputs, outputs=1, constants=(), free=(), **attributes):
    """A model and its feeds. `free` holds the input and the axis of each size that is left open."""
    domain, _, op_type = name.rpartition("::")
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    node = helper.make_node(
        op_type, names, [f"y{index}" for index in range(outputs)], "it", domain=domain, **attributes
    )
    graph = helper.make_graph([node], "case", [], [onnx.ValueInfoProto(name=output) for output in node.output])
    feeds = {}
    for index, array in enumerate(inputs):
        if index in constants:
            graph.initializer.append(onnx.numpy_helper.from_array(array, names[index]))
        elif array is not None:
            array = feeds[names[index]] = np.asarray(array)
            shape = [f"size{index}_{axis}" if (index, axis) in free else size for axis, size in enumerate(array.shape)]
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(names[index], kind, shape))
    imports = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def run_natively(model, feeds, kernel, threads=2):
    session = gw.compile(model, threads=threads)
    assert kernels_of(session) == [kernel]
    # A kernel that declines a small input would leave it to NumPy without a word.
    with mock.patch.object(SegmentPlanner, "_decline", lambda _, member, refusal: pytest.fail(str(refusal))):
        return list(session.run(feeds).values())


def check(model, feeds, kernel, *, peer=True, tolerance=1e-5, threads=(1, 2, 3)):
    """Against the expansion in NumPy, and against ONNX Runtime."""
    judges = [list(gw.compile(model, disable=["native", "whole_attention"]).run(feeds).values())]
    judges += [run_peer(model, feeds)] if peer else []
    for count in threads:
        results = run_natively(model, feeds, kernel, count)
        for judge in judges:
            for got, right in zip(results, judge, strict=True):
                assert_close(got, right, tolerance)
