"""Asks the `onnx` package about the rare operators, one node at a time and without their weights."""

import contextlib
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from graphweld.graph.inference.facts import RULE_ERRORS, Call, Fact
from graphweld.graph.maps import hide_map
from graphweld.operators.shapes import PartialShape
from graphweld.operators.sizes import Dim

Answer = tuple[ir.TypeProtocol | None, PartialShape | None]
REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, *RULE_ERRORS)


def ask_schema(call: Call, attributes: Mapping[str, ir.Attr]) -> list[Answer] | None:
    """Return the type and the shape of each output, or None for an operator that `onnx` does not know."""
    try:
        schema = onnx.defs.get_schema(call.op.type, call.op.opset, call.op.domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    answers: list[Answer] = [(None, None)] * call.op.output_count
    with contextlib.suppress(*REFUSALS):
        answers = _infer(schema, call, attributes)
    return [(kind or _constrained_type(schema, call, index), shape) for index, (kind, shape) in enumerate(answers)]


def describe_call(call: Call, attributes: Mapping[str, ir.Attr]) -> tuple[onnx.NodeProto, dict[str, onnx.TypeProto]]:
    """Return the node as `onnx` takes it, and the types of its inputs."""
    node = onnx.helper.make_node(
        call.op.type,
        ["" if fact is None else f"input_{index}" for index, fact in enumerate(call.inputs)],
        [f"output_{index}" for index in range(call.op.output_count)],
        domain=call.op.domain,
    )
    node.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in attributes.values())
    return node, {name: _type_proto(fact) for name, fact in zip(node.input, call.inputs, strict=True) if fact}


def _infer(schema: onnx.defs.OpSchema, call: Call, attributes: Mapping[str, ir.Attr]) -> list[Answer]:
    node, types = describe_call(call, attributes)
    facts = {name: fact for name, fact in zip(node.input, call.inputs, strict=True) if fact}
    data = {
        name: onnx.numpy_helper.from_array(fact.constant) for name, fact in facts.items() if fact.constant is not None
    }
    imports = [onnx.helper.make_opsetid(call.op.domain, call.op.opset)]
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
    known: dict[str | None, Dim] = {str(dim): dim for fact in facts.values() for dim in fact.shape or ()}
    answers: list[Answer] = []
    for name in node.output:
        proto = inferred.get(name, onnx.TypeProto())
        hide_map(proto)
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        # Some of onnx's rules take a symbolic size for zero.
        dims = (
            None if shape is None else [dim or None if isinstance(dim, int) else known.get(dim.value) for dim in shape]
        )
        answers.append((ir.serde.deserialize_type_proto_for_type(proto), dims))
    return answers


def _type_proto(fact: Fact) -> onnx.TypeProto:
    if fact.dtype is None:
        raise ValueError("the type of an input is not known")
    proto = onnx.TypeProto()
    ir.serde.serialize_type_into(proto, fact.container or ir.TensorType(fact.dtype))
    if fact.shape is not None:
        dims = [dim if isinstance(dim, int) else str(dim) for dim in fact.shape]
        ir.serde.serialize_shape_into(proto, ir.Shape(dims))
    return proto


def _constrained_type(schema: onnx.defs.OpSchema, call: Call, index: int) -> ir.TypeProtocol | None:
    """The type of an input that the schema ties to this output."""
    if schema.outputs:
        parameter = schema.outputs[min(index, len(schema.outputs) - 1)].type_str
        for formal, fact in zip(schema.inputs, call.inputs, strict=False):
            if formal.type_str == parameter and fact is not None and fact.dtype is not None:
                return fact.container or ir.TensorType(fact.dtype)
    return None
