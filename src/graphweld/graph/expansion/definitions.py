"""Expands a standard operator that has no implementation here by the function that ONNX defines it with."""

from typing import Any

import onnx
import onnx_ir as ir

from graphweld.graph.editing import Editor
from graphweld.graph.inference.schemas import REFUSALS, describe_call
from graphweld.graph.inlining import changed_operator, inline_call
from graphweld.graph.queries import bodies_of, captured_values, defined_values, graphs_within
from graphweld.operators import standard_types
from graphweld.operators.elsewhere import CONTROL_FLOW

IMPLEMENTED = standard_types(lambda operator: operator.bind) | set(CONTROL_FLOW)
_DOMAINS = ("", "ai.onnx.preview")


def has_definition(node: ir.Node) -> bool:
    if node.op_type in IMPLEMENTED or node.domain not in _DOMAINS or not onnx.defs.has(node.op_type, node.domain):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, node.domain)
    return bool(schema.has_function or schema.has_context_dependent_function)


def expand_by_definition(editor: Editor, node: ir.Node) -> bool:
    if not has_definition(node) or captured_values(node):
        return False
    try:
        function = _definition(editor, node)
    except (onnx.defs.SchemaError, *REFUSALS):
        return False
    if changed_operator(function, editor.model.opset_imports) or len(node.outputs) > len(function.outputs):
        return False
    kept = {value.name for value in node.outputs}
    for made in inline_call(node, function):
        bodies = [graph for body in bodies_of(made) for graph in graphs_within(body)]
        for graph in bodies:
            graph.opset_imports.update(editor.model.opset_imports)
        for inner in (made, *(inner for graph in bodies for inner in graph)):
            inner.name = editor.node_names.fresh(inner.name or inner.op_type)
        for value in (*made.outputs, *(value for graph in bodies for value in defined_values(graph))):
            if value.name and not (value.name in kept and value.producer() is made):
                value.name = editor.value_names.fresh(value.name)
    return True


def _definition(editor: Editor, node: ir.Node) -> ir.Function:
    call = editor.inference.call(node)
    # The stubs of `onnx` leave out the members that give a definition.
    schema: Any = onnx.defs.get_schema(node.op_type, call.op.opset, node.domain)
    if schema.has_context_dependent_function:
        proto, types = describe_call(call, node.attributes)
        for position, value in enumerate(node.outputs):
            proto.output[position] = proto.output[position] if value.name else ""
        given = [types.get(name, onnx.TypeProto()).SerializeToString() for name in proto.input]
        version = max(item for item in schema.context_dependent_function_opset_versions if item <= call.op.opset)
        body = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), given)
    else:
        version = max(item for item in schema.function_opset_versions if item <= call.op.opset)
        body = schema.get_function_with_opset_version(version)
    definition = onnx.FunctionProto.FromString(body)
    # It lists every output, but makes only those that the node has. An input holds the place of an omitted one.
    pairs = zip(definition.output, node.outputs, strict=False)
    definition.output[:] = [name if value.name else definition.input[0] for name, value in pairs]
    function = ir.serde.deserialize_function(definition)
    if not len(function) or len(node.inputs) > len(function.inputs):
        raise ValueError("the definition does not cover this node")
    for name, attribute in schema.attributes.items():
        if attribute.default_value.name:
            function.attributes[name] = ir.serde.deserialize_attribute(attribute.default_value)
    return function
