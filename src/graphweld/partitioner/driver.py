"""Runs a backend's properties and passes over a model, in order."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.copying import share_opsets
from graphweld.graph.lineage import credited_to
from graphweld.graph.prepare import prepare
from graphweld.graph.queries import bodies_of
from graphweld.graph.shapes import infer_shapes
from graphweld.partitioner.annotation import unannotated_values
from graphweld.partitioner.blame import call_hook, hook_failed
from graphweld.partitioner.decisions import Decision
from graphweld.partitioner.expanding import ExpandOperators
from graphweld.partitioner.options import Options
from graphweld.partitioner.patterns import Chain
from graphweld.partitioner.plugins import attach_to_saved_groups
from graphweld.partitioner.properties import AdjustProperty, ByOpName, Property, declined_because, overrides
from graphweld.partitioner.registry import Backend, Stage, disabled_names, name_of, resolve
from graphweld.partitioner.rewriting import Rewriter
from graphweld.partitioner.search import Search
from graphweld.partitioner.soundness import drop_stray_readers, name_nodes, settle
from graphweld.partitioner.stand_ins import schema_fault
from graphweld.partitioner.subgraph import Subgraph

# A property may keep what `pre_partition` tells it, so each serves one model at a time.
_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_locks_guard = threading.Lock()


def _forget_locks() -> None:
    """A forked child lacks the threads that held them."""
    global _locks_guard
    _locks_guard = threading.Lock()
    _locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)


def apply_backend(
    model: ir.Model,
    backend: Backend,
    training: bool = False,
    disable: Iterable[str] | str = (),
    options: Mapping[str, Any] | None = None,
    switches: Iterable[str] = (),
    *,
    annotated: bool = True,
) -> list[Decision]:
    """Partition the model in place.

    `switches` are further names that `disable` may hold, for the caller to act on. Unless the model is `annotated`
    with types and shapes, they are inferred for the first property that could read them.

    A backend that expands operators counts on a simplified graph. Any other gets the nodes as the user wrote them.
    """
    stages = resolve(backend)
    disabled = disabled_names(stages, disable, switches)
    tracked = Options(options)
    decisions: list[Decision] = []
    if any(isinstance(stage, ExpandOperators) for stage in stages):
        first = stages[0]
        with credited_to("simplify", model):
            if isinstance(first, ExpandOperators) and first.name not in disabled:
                # Expanding joins the sweep that simplifies, where no property comes between them.
                decisions.append(_pass_decision(first.name, prepare(model, training, first.expands)))
                stages = stages[1:]
            else:
                prepare(model, training, lambda node: False)
        annotated = True
    _check_model(model)
    for stage in stages:
        name = name_of(stage)
        if name in disabled:
            decisions.append(Decision(name, (), False, "disabled"))
        elif training and getattr(stage, "inference_only", False):
            decisions.append(Decision(name, (), False, "for inference only"))
        else:
            if not annotated and type(stage) is not ByOpName:
                infer_shapes(model)
                annotated = True
            with _lock_for(stage), credited_to(name, model):
                if isinstance(stage, Property):
                    _run_property(stage, model, tracked, decisions)
                    continue
                unannotated = unannotated_values(model)
                modified = stage(model, training) if isinstance(stage, ExpandOperators) else _run_pass(stage, model)
            decisions.append(_pass_decision(name, modified))
            if modified:
                name_nodes(model.graph)
                _check(name, model)
                annotated = unannotated_values(model) <= unannotated
    return decisions


def _pass_decision(name: str, modified: bool) -> Decision:
    return Decision(name, (), modified, None if modified else "nothing to change")


def _check_model(model: ir.Model) -> None:
    graph = model.graph
    if model.ir_version < 4:
        # These are constants. Under the newer version that functions need, they would become optional inputs.
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        model.ir_version = 4
    share_opsets(model)
    name_nodes(graph)
    try:
        settle(model)
    except GraphweldError as error:
        raise GraphweldError(f"the model cannot be partitioned: {error}") from None


def _lock_for(stage: Stage) -> Any:
    with _locks_guard:
        return _locks.setdefault(id(stage), threading.RLock())


def _run_property(stage: Property, model: ir.Model, options: Options, decisions: list[Decision]) -> None:
    name = stage.name
    attach_to_saved_groups(model, stage)
    if overrides(stage, "pre_partition"):
        call_hook(name, (), stage, "pre_partition", model, options.copy())
        _check(name, model)
    graphs = [model.graph]
    matched = False
    for graph in graphs:
        matched |= _partition_graph(stage, model, graph, MappingProxyType(options), decisions)
        if stage.recursive:
            graphs += [body for node in graph for body in bodies_of(node)]
    if matched:
        _check(name, model)
    if overrides(stage, "post_partition"):
        call_hook(name, (), stage, "post_partition", model)
        _check(name, model)


def _run_pass(whole_graph_pass: Callable[[ir.Model], Any], model: ir.Model) -> bool:
    """Return whether it may have changed the model."""
    name = name_of(whole_graph_pass)
    result = call_hook(name, (), whole_graph_pass, "__call__", model)
    modified = result is not False
    if isinstance(result, ir.passes.PassResult):
        modified = result.modified
        result = result.model
    if isinstance(result, ir.Model):
        if result is not model:
            functions = dict(result.functions)
            model.graph, model.ir_version = result.graph, result.ir_version
            model.functions.clear()
            model.functions.update(functions)
            model.metadata_props.update(result.metadata_props)
            share_opsets(model)
    elif result is not None and not isinstance(result, int):
        raise GraphweldError(f"pass {name!r} must return a model, a PassResult or None, not {result!r}")
    return modified


def _check(name: str, model: ir.Model) -> None:
    try:
        settle(model)
    except GraphweldError as error:
        raise GraphweldError(f"property {name!r} left a broken graph: {error}") from None


def _partition_graph(
    owner: Property, model: ir.Model, graph: ir.Graph, options: Mapping[str, Any], decisions: list[Decision]
) -> bool:
    """Return whether the property was shown any subgraph, and so may have changed the graph."""
    matches = Search(owner, graph, decisions).find_matches()
    if not matches:
        return False
    rewriter = Rewriter(owner, model, graph)
    touched: dict[ir.Value, None] = {}
    for nodes, selector in matches:
        if isinstance(selector, Chain):
            selector.rebind(rewriter.successors)
        subgraph = Subgraph(nodes, selector, model, options)
        names = tuple(node.name or "" for node in nodes)
        touched.update(dict.fromkeys((*subgraph.inputs, *subgraph.outputs)))
        declined_because.set(None)
        if isinstance(owner, AdjustProperty):
            _adjust(owner, subgraph)
            reason = declined_because.get()
            decisions.append(Decision(owner.name, names, reason is None, reason))
            continue
        replacement = call_hook(owner.name, nodes, owner, "create_node", subgraph)
        if replacement is None:
            touched.update((value, None) for node in nodes for value in node.outputs)
            decisions.append(Decision(owner.name, names, False, declined_because.get() or "rejected by create_node"))
            continue
        try:
            call = rewriter.replace(subgraph, replacement)
        except (GraphweldError, ValueError) as error:
            raise hook_failed(owner.name, "create_node", nodes, error) from error
        decisions.append(Decision(owner.name, names, True, group=None if call is None else call.name))
        touched.update(dict.fromkeys(() if call is None else call.outputs))
    if isinstance(owner, AdjustProperty):
        rewriter.settle_constants(touched)
    call_hook(owner.name, (), rewriter, "finish")
    drop_stray_readers(list(touched))
    return True


def _adjust(owner: AdjustProperty, subgraph: Subgraph) -> None:
    """Hold the nodes to their schemas, unless they fell short of them before."""
    sound = [node for node in subgraph.nodes if schema_fault(subgraph.model, node) is None]
    call_hook(owner.name, subgraph._members, owner, "adjust", subgraph)
    for node in sound:
        if node.graph is not None and (fault := schema_fault(subgraph.model, node)):
            raise GraphweldError(f"property {owner.name!r} left a broken graph: {fault}")
