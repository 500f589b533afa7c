"""Builds small models, and runs them in ONNX Runtime with its optimizations off."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from graphweld.graph.copying import copy_model
from graphweld.graph.prepare import prepare
from tests.peer import run_peer
from tests.small_models import normal


def parse(text, opset=20, **constants):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{header} case {text}")
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    )
    return ir.from_proto(proto)


def prepared(model, **options):
    model = copy_model(model)
    prepare(model, **options)
    return model


def operators(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def assert_close(results, expected, tolerance=2e-5):
    for result, right in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        np.testing.assert_allclose(result, right, rtol=tolerance, atol=tolerance)


def check_prepared(model, tolerance=2e-5, **feeds):
    """Return the prepared model, which must be valid and give the same answers. A tuple stands for random data."""
    feeds = {name: normal(*feed) if isinstance(feed, tuple) else feed for name, feed in feeds.items()}
    result = prepared(model)
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    assert [value.name for value in result.graph.outputs] == [value.name for value in model.graph.outputs]
    assert_close(run_peer(result, feeds), run_peer(model, feeds), tolerance)
    return result


def check_expanded(op_type, inputs, ranks, opset, domain="com.microsoft", constants=(), tolerance=2e-5, **attributes):
    """Prepare one node whose first axes are free. `ranks` has an entry for each output, and None omits it."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    outputs = ["" if rank is None else f"y{index}" for index, rank in enumerate(ranks)]
    feeds = {name: inputs[index] for index, name in enumerate(names) if name and index not in constants}

    def declare(name, array):
        shape = [f"size{array.shape[0]}", *array.shape[1:]] if array.ndim else []
        return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape)

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, outputs, "the_node", domain=domain, **attributes)],
        "case",
        [declare(name, array) for name, array in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
        [numpy_helper.from_array(inputs[index], names[index]) for index in constants if names[index]],
    )
    imports = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = ir.from_proto(onnx.helper.make_model(graph, opset_imports=imports, ir_version=10))
    result = check_prepared(model, tolerance, **feeds)
    assert not any(node.op_identifier()[:2] == (domain, op_type) for node in result.graph)
    assert [len(value.shape) for value in result.graph.outputs] == [rank for rank in ranks if rank is not None]
    return result
