"""The `onnxruntime` backend: hands the largest subgraphs that ONNX Runtime supports to it."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphweld.rules import (
    Editor,
    GraphweldError,
    Group,
    Predicate,
    Property,
    Selector,
    Subgraph,
    bodies_of,
    can_run,
    constant_of,
    is_constant,
    is_op,
    kind_of,
    opset_of,
    rank_of,
    refresh,
)

# A serialized model must stay under 2 GB. Weights beyond this budget are fed on each run, without a copy.
_EMBEDDED_BYTES = 1 << 30
_FATAL_ERRORS_ONLY = 4
_NUMPY_TYPES = frozenset(dtype for dtype in ir.DataType if dtype and dtype.numpy().type.__module__ == "numpy")
_TYPES_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


class Delegate(Property):
    """Runs subgraphs in ONNX Runtime. Groups that an earlier property made stay where they are.

    The option `onnxruntime_operators` is "all", "missing" for those that graphweld has no operator of its own for,
    or a list of names. `onnxruntime_threads` sizes each subgraph's pool.
    """

    name = "onnxruntime"
    tier = "delegate"
    recursive = True

    _is_wanted: Callable[[ir.Node], bool]
    _threads: int

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        _runtime()
        self._is_wanted = _read_operators(options.get("onnxruntime_operators", "all"))
        threads = options.get("onnxruntime_threads", 0)
        if not str(threads).isdecimal():
            raise GraphweldError(f"option 'onnxruntime_threads' must be a count, not {threads!r}")
        self._threads = int(threads)
        if any(_is_untyped(node) for node in model.graph.all_nodes()):
            Editor(model).sweep([self._learn_types])
            refresh(model)

    def _learn_types(self, editor: Editor, node: ir.Node) -> bool:
        """Only ONNX Runtime knows what its own operators give, and outside its group a value needs a type."""
        for value in node.inputs:
            if value is not None and value.type is None and (dtype := editor.fact(value).dtype) is not None:
                value.type = editor.fact(value).container or ir.TensorType(dtype)
        is_typed = all(value is None or value.type is not None for value in node.inputs)
        if is_typed and _is_untyped(node) and self._is_wanted(node):
            # Its errors share no base class, and the selector reports them.
            with contextlib.suppress(Exception):
                found = _start(_graph_of(node), threads=1).get_outputs()
                for value, output in zip((value for value in node.outputs if value.name), found, strict=True):
                    if output.type in _TYPES_BY_NAME:
                        value.type = ir.TensorType(_TYPES_BY_NAME[output.type])
                        value.shape = ir.Shape([None] * len(output.shape)) if output.shape else value.shape
            editor.inference.visit(node)
        return False

    def create_selector(self) -> Selector:
        refusals: dict[object, str | None] = {}

        def is_supported(node: ir.Node) -> bool:
            if kind_of(node) is not None or not self._is_wanted(node):
                return False
            reason = _why_unsupported(node, refusals)
            return reason is None or selector.decline(reason, node)

        selector = Predicate(is_supported)
        return selector

    def create_node(self, subgraph: Subgraph) -> Any:
        if all(is_op(node, "Constant") for node in subgraph.nodes):
            return self.decline("there is nothing to compute")
        subgraph.attributes["threads"] = self._threads
        subgraph.attributes["operators"] = sorted({node.op_type for node in subgraph.nodes})
        return super().create_node(subgraph)

    def create_kernel(self, group: Group) -> Callable[..., Any]:
        return _Kernel(group)


def properties() -> list[Property]:
    return [Delegate()]


class _Kernel:
    """The session is made on the first run, which also tells the input types that inference could not."""

    def __init__(self, group: Group) -> None:
        self._body = group.function.graph
        self._threads = group.attributes.get("threads", 0)
        self._embedded = _constants_to_embed(group.node.inputs)
        self._session: Any = None

    def __call__(self, *arrays: Any) -> list[Any]:
        fed = {index: array for index, array in enumerate(arrays) if index not in self._embedded}
        if self._session is None:
            self._session = _start(self._standalone_graph(fed), self._threads or _usable_cores())
        names = [value.name for value in self._body.inputs]
        return self._session.run(None, {names[index]: _as_feed(array) for index, array in fed.items()})

    def _standalone_graph(self, fed: Mapping[int, Any]) -> ir.Graph:
        graph = self._body.clone()
        parameters = list(graph.inputs)
        graph.inputs[:] = [parameters[index] for index in fed]
        for index, array in self._embedded.items():
            parameters[index].const_value = ir.tensor(array)
            graph.register_initializer(parameters[index])
        for index, array in fed.items():
            if parameters[index].type is None:
                parameters[index].type = _type_of(array)
        # ONNX Runtime infers these itself, and would read meaning into the names of sizes.
        for node in graph:
            for value in node.outputs:
                value.type = value.shape = None
        return graph


def _constants_to_embed(values: Sequence[ir.Value | None]) -> dict[int, np.ndarray]:
    arrays = {index: array for index, value in enumerate(values) if (array := constant_of(value)) is not None}
    embedded, total = {}, 0
    for index in sorted(arrays, key=lambda index: arrays[index].nbytes):
        total += arrays[index].nbytes
        if total <= _EMBEDDED_BYTES:
            embedded[index] = arrays[index]
    return embedded


def _as_feed(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_feed(item) for item in value]
    return np.require(value, requirements=["C", "A"]) if isinstance(value, np.ndarray | np.generic) else value


def _type_of(value: Any) -> ir.TypeProtocol:
    if isinstance(value, list):
        return ir.SequenceType(_type_of(value[0]) if value else ir.TensorType(ir.DataType.FLOAT))
    return ir.TensorType(ir.DataType.from_numpy(value.dtype))


def _is_untyped(node: ir.Node) -> bool:
    return node.domain != "" and kind_of(node) is None and any(item.name and item.type is None for item in node.outputs)


def _read_operators(option: Any) -> Callable[[ir.Node], bool]:
    if option == "all":
        return lambda node: True
    if option == "missing":
        return lambda node: not bodies_of(node) and not is_op(node, "Constant") and not can_run(node)
    names = option.split(",") if isinstance(option, str) else option
    if not isinstance(names, Iterable) or not all(isinstance(name, str) for name in names):
        raise GraphweldError(f"option 'onnxruntime_operators' must be 'all', 'missing' or names, not {option!r}")
    wanted = frozenset(names)
    return lambda node: node.op_type in wanted


def _why_unsupported(node: ir.Node, refusals: dict[object, str | None]) -> str | None:
    """Ask by loading the node alone, since support depends on the opset, the types and the attributes."""
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.dtype and not is_constant(value) and value.dtype not in _NUMPY_TYPES:
            return f"{value.name} is of type {value.dtype.name}, which ONNX Runtime cannot exchange with NumPy"
    bodies = bodies_of(node)
    if bodies or is_op(node, "Constant"):
        return next(filter(None, (_why_unsupported(inner, refusals) for body in bodies for inner in body)), None)
    if any(value is not None and value.type is None for value in node.inputs):
        known = (node.domain, node.op_type) in _known_operators()
        return None if known else f"ONNX Runtime has no operator {node.op_type}"
    types = tuple(value and (str(value.type), rank_of(value)) for value in node.inputs)
    key = (node.op_identifier(), types, len(node.outputs), repr(list(node.attributes.values())))
    if key not in refusals:
        try:
            _start(_graph_of(node), threads=1)
            refusals[key] = None
        except Exception as error:  # its errors share no base class
            refusals[key] = f"ONNX Runtime refuses {node.op_type}: {str(error).strip().splitlines()[0]}"
    return refusals[key]


def _graph_of(node: ir.Node) -> ir.Graph:
    inputs = [value and _placeholder(f"input_{index}", value) for index, value in enumerate(node.inputs)]
    outputs = [ir.Value(name=value.name and f"output_{index}") for index, value in enumerate(node.outputs)]
    assert node.graph is not None
    return ir.Graph(
        [value for value in inputs if value is not None],
        [value for value in outputs if value.name],
        nodes=[ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)],
        opset_imports={"": node.graph.opset_imports.get("", 13), node.domain: opset_of(node)},
    )


def _placeholder(name: str, like: ir.Value) -> ir.Value:
    return ir.Value(name=name, type=like.type, shape=None if like.shape is None else ir.Shape([None] * len(like.shape)))


def _start(graph: ir.Graph, threads: int) -> Any:
    runtime = _runtime()
    graph.name = "delegated"
    opsets = [onnx.helper.make_opsetid(*opset) for opset in graph.opset_imports.items()]
    # The oldest version that will do, as ONNX Runtime lags behind the standard.
    version = max(4, onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True))
    options = runtime.C.SessionOptions()
    options.log_severity_level = _FATAL_ERRORS_ONLY
    options.intra_op_num_threads = threads
    # A spinning pool would take the cores from the kernels that run next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    serialized = ir.to_proto(ir.Model(graph, ir_version=version)).SerializeToString()
    return runtime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _known_operators() -> frozenset[tuple[str, str]]:
    """Those with a CPU kernel, and those that the standard defines in terms of others."""
    kernels = _runtime().C.get_all_opkernel_def()
    names = {(kernel.domain, kernel.op_name) for kernel in kernels if kernel.provider == "CPUExecutionProvider"}
    for schema in onnx.defs.get_all_schemas():
        if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
            names.add((schema.domain, schema.name))
    return frozenset(names)


def _runtime() -> ModuleType:
    """The classes here are still ONNX Runtime's after `patch_onnxruntime`."""
    try:
        return importlib.import_module("onnxruntime").capi.onnxruntime_inference_collection  # type: ignore[no-any-return]
    except (ImportError, AttributeError):  # the second is for our stand-in
        raise GraphweldError("ONNX Runtime is not installed: pip install onnxruntime") from None
