"""Builds small models from ONNX's text form, and checks them against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import onnx.parser

import graphweld as gw
from tests.peer import run_peer


def build(body, feeds, constants=None, outputs=("y",), opset=21, domains=(), fixed_from=99):
    """The axes of the inputs before `fixed_from` are free, so one model serves many shapes."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> case () => () {{ {body} }}')
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
    for name, array in feeds.items():
        axes = [f"{name}{axis}" if axis < fixed_from else size for axis, size in enumerate(array.shape)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, axes))
    for name, array in (constants or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return onnx.shape_inference.infer_shapes(model)


def assert_close(got, right, tolerance=1e-5):
    """The tolerance is relative to the largest finite value."""
    assert (got.shape, got.dtype) == (right.shape, right.dtype)
    if right.dtype.kind != "f":
        np.testing.assert_array_equal(got, right)
        return
    largest = np.abs(right[np.isfinite(right)]).max(initial=0)
    np.testing.assert_allclose(got, right, rtol=0, atol=tolerance * largest)


def kernels_of(session):
    return [step.kernel for step in session.placement() if step.kernel not in ("views", "shape arithmetic")]


def check(body, feeds, constants=None, *, kernel, outputs=("y",), opset=21, tolerance=1e-5, **settings):
    """Compare one or more sets of feeds. All steps must be native, and one must have `kernel` in its name."""
    every = feeds if isinstance(feeds, list) else [feeds]
    model = build(body, every[0], constants, outputs, opset)
    session = gw.compile(model, threads=settings.pop("threads", 2), **settings)
    assert any(kernel in name for name in kernels_of(session)), session.placement()
    assert all(step.tier != "host" or step.kernel == "shape arithmetic" for step in session.placement())
    for one in every:
        with warnings.catch_warnings():
            warnings.simplefilter("error", gw.GraphweldWarning)
            results = session.run(one)
        for got, right in zip(results.values(), run_peer(model, one), strict=True):
            assert_close(got, right, tolerance)
    return session
