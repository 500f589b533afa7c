"""From a model to one that also gives gradients."""

import functools
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from graphweld import formats
from graphweld.autodiff.backward import backward, explaining_failure
from graphweld.autodiff.bodies import finished_nodes
from graphweld.autodiff.recurrent import RECURRENT, spell_as_scans
from graphweld.autodiff.sequences import filled
from graphweld.autodiff.varying import holds_floats, is_float, varying_values
from graphweld.errors import GraphweldError
from graphweld.formats.mxnet.retranslation import Retranslate, offer_retranslation, retranslation_of
from graphweld.graph.building import Builder
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.copying import copy_model, copy_type, share_opsets
from graphweld.graph.editing import Editor
from graphweld.graph.groups import DOMAIN, KIND_KEY
from graphweld.graph.names import make_names_unique
from graphweld.graph.opsets import obstacle_to_raising, raise_opset
from graphweld.graph.prepare import prepare
from graphweld.graph.queries import is_op
from graphweld.graph.shapes import infer_shapes
from graphweld.graph.weight_reads import rewritten_weights
from graphweld.operators import lookup

# The first operator set in which a scatter can add, as the gradient of an embedding must, and its IR version.
_LEAST_OPSET, _LEAST_IR_VERSION = 16, 8
_KEPT_WHOLE = ("BatchNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def grad(model: formats.Source, wrt: Iterable[str] | str, output: str | None = None) -> ir.Model:
    """Return a new model with one more output, `NAME_grad`, for each input or initializer that `wrt` names.

    It is the gradient of the sum of all elements of the float outputs, or of the one that `output` names.
    The groups of a partitioned model are opened, and `compile` forms them again.
    """
    original = formats.load(model)
    result = copy_model(original)
    names = _names_in(wrt)
    _check_names(result.graph, names)
    for name in sorted(rewritten_weights(result).intersection(names)):
        raise GraphweldError(f"wrt names {name!r}, which was rewritten for inference. Partition with training=True")
    _normalize(result)
    graph = result.graph
    sources = _sources(graph)
    _spell_recurrent_layers(result, [sources[name] for name in names])
    builder = Builder(graph.opset_imports[""])
    seeds = [(value, filled(builder.term(value), 1)) for value in _differentiated(graph, output)]
    gradients = backward(builder, list(graph), seeds, [sources[name] for name in names])
    for name, gradient in zip(names, gradients, strict=True):
        # Two gradients may be one value, and each output needs its own.
        value, source = gradient.apply("Identity").value, sources[name]
        value.name, value.type = f"{name}_grad", copy_type(source.type)
        value.shape = None if source.shape is None else source.shape.copy()
        graph.outputs.append(value)
    graph.extend(finished_nodes(builder, "grad"))
    for node in graph.all_nodes():
        graph.opset_imports.setdefault(node.domain, 1)
    share_opsets(result)
    remove_dead_nodes(graph, keep=set(graph.initializers.values()))
    make_names_unique(graph)
    if (retranslate := retranslation_of(original)) is not None:
        offer_retranslation(result, functools.partial(_grad_at_ranks, retranslate, names, output))
    return result


def _grad_at_ranks(
    retranslate: Retranslate, wrt: list[str], output: str | None, ranks: Mapping[str, int], outputs: Sequence[str] = ()
) -> ir.Model:
    """`outputs` are not passed on, since they would join the sum that is differentiated."""
    return grad(retranslate(ranks), wrt, output)


def _spell_recurrent_layers(model: ir.Model, wrt: Sequence[ir.Value]) -> None:
    """Only those that a gradient may cross, since the others are faster whole."""
    varying = varying_values(model.graph, wrt)
    layers = [
        node for node in model.graph.all_nodes() if is_op(node, *RECURRENT) and varying.intersection(node.outputs)
    ]
    if layers:
        editor, weights = Editor(model, wrt, annotated=True), set(model.graph.initializers.values())
        for node in layers:
            with explaining_failure(node):
                spell_as_scans(editor.after(node))
        remove_dead_nodes(model.graph, keep=weights)
        make_names_unique(model.graph)
        infer_shapes(model)


def _names_in(wrt: Iterable[str] | str) -> list[str]:
    names = [wrt] if isinstance(wrt, str) or not isinstance(wrt, Iterable) else list(wrt)
    if not names or not all(isinstance(name, str) for name in names):
        raise GraphweldError(f"wrt must list the names of inputs or initializers, but is {wrt!r}")
    return list(dict.fromkeys(names))


def _sources(graph: ir.Graph) -> dict[str | None, ir.Value]:
    return {value.name: value for value in (*graph.initializers.values(), *graph.inputs)}


def _check_names(graph: ir.Graph, names: Sequence[str]) -> None:
    sources = _sources(graph)
    taken = {*sources, *(value.name for value in graph.outputs)}
    for name in names:
        if name not in sources:
            hint = ". Partition with training=True to keep every weight" if DOMAIN in graph.opset_imports else ""
            raise GraphweldError(f"wrt names {name!r}, which is not an input or an initializer of the model{hint}")
        value = sources[name]
        if not (is_float(value) or (value.const_value is not None and value.const_value.dtype.is_floating_point())):
            raise GraphweldError(f"wrt names {name!r}, which is not a float tensor and so has no gradient")
        if f"{name}_grad" in taken:
            raise GraphweldError(f"the model already has an input, initializer or output named '{name}_grad'")


def _normalize(model: ir.Model) -> None:
    """Leave one flat graph of standard operators, with types and shapes, and with the weights as they were."""
    for function in model.functions.values():
        # Without its kind, a group is a function like any other, and is inlined.
        function.metadata_props.pop(KIND_KEY, None)
    model.opset_imports.setdefault("", _LEAST_OPSET)
    prepare(model, training=True, expands=_has_no_own_gradient)
    if model.opset_imports[""] < _LEAST_OPSET:
        if (obstacle := obstacle_to_raising(model, _LEAST_OPSET)) is not None:
            raise GraphweldError(f"gradients need operator set {_LEAST_OPSET}, but {obstacle}")
        raise_opset(model, _LEAST_OPSET)
        prepare(model, training=True, expands=_has_no_own_gradient)
    model.opset_imports.pop(DOMAIN, None)
    model.ir_version = max(model.ir_version, _LEAST_IR_VERSION)


def _has_no_own_gradient(node: ir.Node) -> bool:
    """A user's gradient need not be that of the operator's expansion, and the others' own take fewer passes."""
    operator = lookup(node.op_type, node.domain)
    return (operator is None or operator.gradient is None) and not is_op(node, *_KEPT_WHOLE)


def _differentiated(graph: ir.Graph, output: str | None) -> list[ir.Value]:
    if output is not None and output not in [value.name for value in graph.outputs]:
        listed = ", ".join(repr(value.name) for value in graph.outputs)
        raise GraphweldError(f"the model has no output named {output!r}. Its outputs are {listed}")
    chosen = [value for value in graph.outputs if output in (None, value.name) and holds_floats(value)]
    if not chosen:
        raise GraphweldError(f"output {output!r} is not a float tensor" if output else "the model has no float output")
    return chosen
