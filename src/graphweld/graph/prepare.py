"""Brings a model into the form that properties and kernels expect."""

from collections.abc import Callable

import onnx_ir as ir

from graphweld.graph import empties, views
from graphweld.graph.axis_names import note_reliance
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.copying import share_opsets
from graphweld.graph.editing import Editor
from graphweld.graph.expansion import Expander
from graphweld.graph.folding import Folder, refuse_huge_constants
from graphweld.graph.inlining import inline_functions
from graphweld.graph.merging import Merger
from graphweld.graph.names import make_names_unique
from graphweld.graph.ordering import check_nesting, put_in_order
from graphweld.graph.queries import is_constant, is_op
from graphweld.graph.shapes import annotate
from graphweld.graph.widening import Widener


def prepare(model: ir.Model, training: bool = False, expands: Callable[[ir.Node], bool] = lambda node: True) -> bool:
    """Simplify the model in place, and annotate its values with their types and shapes.

    With `training`, every float initializer of the main graph keeps its name, its value and its readers.
    `expands` says which operators may be expanded, and the result whether any was.
    """
    graph = model.graph
    for root in (graph, *(function.graph for function in model.functions.values())):
        check_nesting(root)
    share_opsets(model)
    put_in_order(graph)
    if model.ir_version < 4:
        # Until then a weight had to be listed as an input too. Later versions would take it for an optional input.
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        model.ir_version = 4
    make_names_unique(graph)
    note_reliance(model)
    inline_functions(model)
    weights = {value for value in graph.initializers.values() if training and _is_weight(value)}
    remove_dead_nodes(graph, weights)

    editor, widener = Editor(model, weights), Widener()
    expander = Expander(widener, expands)
    editor.inference.will_expand = expands
    reshaping = (views.unflatten_transpose, views.merge_transposes, views.fix_reshape_target)
    emptiness = (empties.drop_placeholders, empties.restore_row_sizes)
    editor.sweep([Folder(), *emptiness, widener, expander, *reshaping, Merger()])
    remove_dead_nodes(graph, weights)
    # Most Shape nodes have gone by now, so this waits until the rest is done.
    if any(_reads_inner_shape(node) for node in graph.all_nodes()):
        editor.sweep([Folder(), views.read_sizes_at_origin, Merger()])
        remove_dead_nodes(graph, weights)
    refuse_huge_constants(editor)
    annotate(editor.inference)
    return expander.has_expanded


def _is_weight(value: ir.Value) -> bool:
    return is_constant(value) and value.const_value is not None and value.const_value.dtype.is_floating_point()


def _reads_inner_shape(node: ir.Node) -> bool:
    return is_op(node, "Shape") and any(value is not None and value.producer() for value in node.inputs)
