"""The last tier: ONNX's own reference evaluator, for operators with no host implementation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.operators.op import Op
from graphweld.operators.registry import Implementation

if TYPE_CHECKING:
    import onnx
    from onnx.reference import ReferenceEvaluator


def bind_reference(op: Op, input_types: Sequence[Any] | None = None) -> Implementation | None:
    """The reference implementation of `op`, or None if ONNX does not know the operator.

    `input_types` has a NumPy type or None for each input. Given all of them, the evaluator is built at once,
    so that an operator that has a definition but no implementation also gives None.
    """
    schema = _find_schema(op)
    if schema is None:
        return None
    evaluators: dict[tuple[Any, ...], ReferenceEvaluator] = {}
    if input_types and all(isinstance(kind, np.dtype) for kind in input_types):
        try:
            evaluators[tuple(input_types)] = _build_evaluator(op, schema, input_types)
        except NotImplementedError:
            return None

    def run(*inputs: Any) -> Sequence[Any]:
        # Some operators are defined as functions, whose bodies depend on the input types.
        kinds = tuple(None if value is None else getattr(value, "dtype", "other") for value in inputs)
        # Copies, because a few reference operators write to their inputs.
        feeds = {f"input_{index}": _copied(value) for index, value in enumerate(inputs) if value is not None}
        try:
            if kinds not in evaluators:
                evaluators[kinds] = _build_evaluator(op, schema, kinds)
            results = evaluators[kinds].run(None, feeds)
        except (RuntimeError, TypeError, AssertionError, KeyError, AttributeError, ImportError) as error:
            raise ValueError(f"ONNX's reference evaluator failed: {error.__cause__ or error}") from error
        return [_as_value(result) for result in results]

    return run


def _find_schema(op: Op) -> "onnx.defs.OpSchema | None":
    import onnx

    try:
        schema = onnx.defs.get_schema(op.type, op.opset, "" if op.domain == "ai.onnx" else op.domain)
    except onnx.defs.SchemaError:
        return None
    # An `Op` holds no graphs.
    needs_graph = any(
        attribute.required and attribute.type == onnx.defs.OpSchema.AttrType.GRAPH
        for attribute in schema.attributes.values()
    )
    return None if needs_graph else schema


def _build_evaluator(op: Op, schema: "onnx.defs.OpSchema", kinds: Sequence[Any]) -> "ReferenceEvaluator":
    import onnx
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    names = ["" if kind is None else f"input_{index}" for index, kind in enumerate(kinds)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind), None)
        if isinstance(kind, np.dtype)
        else helper.make_empty_tensor_value_info(name)
        for name, kind in zip(names, kinds, strict=True)
        if name
    ]
    outputs = [helper.make_empty_tensor_value_info(f"output_{index}") for index in range(op.output_count)]
    node = helper.make_node(op.type, names, [output.name for output in outputs], domain=schema.domain)
    for name, value in op.attributes.items():
        if name not in schema.attributes:
            raise ValueError(f"{op.type} has no attribute {name!r}")
        plain: Any = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        kind: Any = schema.attributes[name].type
        node.attribute.append(helper.make_attribute(name, plain, attr_type=kind.value))
    versions = {"": onnx.defs.onnx_opset_version(), schema.domain: op.opset}
    imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    graph = helper.make_graph([node], op.type, inputs, outputs)
    return ReferenceEvaluator(helper.make_model(graph, opset_imports=imports))


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _as_value(result: Any) -> Any:
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return np.asarray(result, object if result.dtype.kind == "U" else None)
