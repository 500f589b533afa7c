"""Calls a custom operator's functions, and holds their results to what the operator declares."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.operators.custom.declarations import Input, call_user, mistake, results_for
from graphweld.operators.dtypes import dtype_of
from graphweld.operators.gradients import unbroadcast_all
from graphweld.operators.op import Op
from graphweld.operators.record import Compute, Operator
from graphweld.operators.sizes import UnknownError
from graphweld.operators.terms import Term

if TYPE_CHECKING:
    import onnx_ir as ir

    from graphweld.autodiff.backward import Backward
    from graphweld.graph.building import Builder
    from graphweld.graph.expansion.use import Use
    from graphweld.kernels.formulas.elements import Element, Translation

# A type and a shape, as far as they are known.
Outline = tuple[np.dtype | None, Sequence[object] | None]


def bind(operator: Operator, op: Op) -> Compute:
    _check_attributes(operator, op)

    def run(*inputs: Any) -> list[np.ndarray]:
        arrays = [_read_only(operator, item) for item in inputs]
        declared, results = results_for(operator, op, arrays), _listed(call_user(operator, "compute", op, *arrays))
        if len(results) < len(declared):
            raise mistake(operator, "compute", f"gave {len(results)} results for {len(declared)} outputs")
        checked = []
        for position, (result, (dtype, shape)) in enumerate(zip(results, declared, strict=False)):
            if not isinstance(result, np.ndarray | np.generic):
                raise mistake(operator, "compute", f"must return arrays, not {type(result).__name__}")
            _check(operator, "compute", f"output {position}", (result.dtype, result.shape), (dtype, shape))
            # It may be a view of an input, or a buffer that the next call fills again.
            checked.append(np.array(result, order="C"))
        return checked

    return run


def backward(operator: Operator, node: Backward) -> Sequence[Term | None]:
    arrived = [part or output.full(0) for part, output in zip(node.gradients, node.outputs, strict=True)]
    given = arrived[0] if len(arrived) == 1 else arrived
    parts = _terms(operator, "gradient", call_user(operator, "gradient", node.op, given, *node.inputs))
    if len(parts) != len(node.inputs):
        raise mistake(operator, "gradient", f"gave {len(parts)} terms for {len(node.inputs)} inputs")
    for position, (part, source) in enumerate(zip(parts, node.inputs, strict=True)):
        if part is not None and node.wanted[position]:
            shaped_like = node.outputs[0] if operator.elementwise else source
            _check(operator, "gradient", f"input {position}", _known(part), (_known(source)[0], _known(shaped_like)[1]))
    return unbroadcast_all(node, parts) if operator.elementwise else parts


def expand(operator: Operator, build: Builder, use: Use) -> list[ir.Value | None]:
    inputs = [None if value is None else build.term(value) for value in use.inputs]
    try:
        results = _terms(operator, "expansion", call_user(operator, "expansion", use.op, *inputs))
    except GraphweldError as error:
        if isinstance(error.__cause__, UnknownError):
            raise error.__cause__ from None
        raise
    for position in range(use.op.output_count):
        if use.wants(position) and (position >= len(results) or results[position] is None):
            raise mistake(operator, "expansion", f"gave no term for output {position}")
    for position, (result, output) in enumerate(zip(results, use.outputs, strict=False)):
        if result is not None and operator.has_shape_rule:
            dtype, shape = _known(build.term(output))
            _check(operator, "expansion", f"output {position}", _known(result), (None if use.widened else dtype, shape))
    return [None if result is None else result.value for result in results]


def translate(operator: Operator, node: Translation) -> Element:
    inputs = node.operands()
    result, *others = _listed(call_user(operator, "formula", node.op, *inputs)) or [None]
    if others or not isinstance(result, type(inputs[0])):
        raise mistake(operator, "formula", "must return one term that it made from its inputs")
    # An input that goes unread could not give the result its shape.
    if not all(map(result.depends_on, inputs)):
        raise node.refusal("has a formula that leaves an input unread")
    (declared,) = results_for(operator, node.op, [Input(item.dtype, ()) for item in inputs])
    _check(operator, "formula", "output 0", (result.dtype, None), declared)
    return result


def _check_attributes(operator: Operator, op: Op) -> None:
    assert operator.compute is not None
    try:
        signature = inspect.signature(operator.compute)
    except (TypeError, ValueError):  # some functions written in C have none
        return
    try:
        signature.bind_partial(**op.attributes)
    except TypeError as error:
        raise mistake(operator, "compute", f"does not take the node's attributes: {error}") from error


def _read_only(operator: Operator, given: Any) -> np.ndarray | None:
    if given is None:
        return None
    if not isinstance(given, np.ndarray):
        raise GraphweldError(f"operator {operator.name!r} takes only tensors")
    array = given.view()
    array.flags.writeable = False
    return array


def _listed(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def _terms(operator: Operator, part: str, returned: Any) -> list[Term | None]:
    if returned is None or not all(item is None or isinstance(item, Term) for item in _listed(returned)):
        raise mistake(operator, part, f"must return a list of terms that it made from its arguments, not {returned!r}")
    return _listed(returned)


def _known(term: Term) -> Outline:
    dtype = shape = None
    with contextlib.suppress(UnknownError):
        dtype = dtype_of(term.dtype)
    with contextlib.suppress(UnknownError):
        shape = term.builder.shape(term.value)
    return dtype, shape


def _check(operator: Operator, part: str, place: str, found: Outline, wanted: Outline) -> None:
    """What is None or symbolic on either side passes."""
    (dtype, shape), (wanted_dtype, wanted_shape) = found, wanted
    if dtype is not None and wanted_dtype is not None and dtype != wanted_dtype:
        raise mistake(operator, part, f"gave {dtype} for {place}, which is of type {wanted_dtype}")
    if shape is None or wanted_shape is None:
        return
    pairs = zip(shape, wanted_shape, strict=False)
    if len(shape) != len(wanted_shape) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise mistake(operator, part, f"gave shape {tuple(shape)} for {place}, which has shape {tuple(wanted_shape)}")
