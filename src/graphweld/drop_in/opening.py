"""Compiles a model as a `SessionOptions` asks. A setting that decides the answer takes effect or is refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld import formats
from graphweld.drop_in.errors import Mistake, also_as
from graphweld.drop_in.native_options import (
    add_hidden_settings,
    hides_settings,
    is_native,
    readable_options,
    refuse_external_data,
)
from graphweld.drop_in.options import (
    CPU_PROVIDER,
    DATA_FOLDER_ENTRY,
    REFUSED_ENTRIES,
    GraphOptimizationLevel,
    SessionOptions,
)
from graphweld.drop_in.original import imported_original, is_replaced, open_original, original
from graphweld.errors import GraphweldError, warn
from graphweld.formats.onnx import ExternalData
from graphweld.runtime.cached.model_file import open_model_file, outline_of
from graphweld.runtime.compiled import is_compiled
from graphweld.runtime.compiler import compile, partition
from graphweld.runtime.host import Unsupported, without_reference_tier
from graphweld.runtime.session import Session
from graphweld.system.collector import collector_paused

if TYPE_CHECKING:
    import onnx_ir as ir


def settings_of(options: Any) -> SessionOptions:
    """A copy of either library's options, as far as they can be read without knowing the model."""
    if is_native(options):
        return readable_options(options)
    if not isinstance(options, SessionOptions):
        raise also_as(f"sess_options must be a SessionOptions, not {type(options).__name__}", TypeError)
    return options._copy()


@collector_paused()
def open_session(source: Any, settings: SessionOptions, given: Any, tell: Callable[[str], None] = warn) -> Session:
    """`settings` are those of `given`, and gain what only the model brings out."""
    for key, value in REFUSED_ENTRIES.items():
        if settings._entries.get(key) == value:
            raise GraphweldError(f"graphweld does not support the configuration entry {key} = {value}")
    native = given if hides_settings(given) else None
    if is_compiled(source):
        return _open_compiled(source, settings, native)
    model, shapes = _model_and_shapes(source, settings, native)
    fuses = settings.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    backend = "cpu" if fuses else "static_shape"
    if path := settings.optimized_model_filepath:
        if (classes := imported_original()) and is_replaced():  # its tools expect a file of its own operators
            _write_as_original(classes, source, settings)
        else:
            formats.save(partition(formats.load(model, shapes=shapes), backend), path)
    return _compile(model, backend, settings.intra_op_num_threads or None, shapes, tell)


def _write_as_original(classes: ModuleType, source: Any, settings: SessionOptions) -> None:
    try:
        open_original(classes, source, settings._copy(enable_profiling=False), [CPU_PROVIDER])
    except Exception as error:  # its errors share no base class
        raise GraphweldError(f"cannot write {settings.optimized_model_filepath}: {error}") from error


def _compile(model: Any, backend: str, threads: int | None, shapes: Any, tell: Callable[[str], None]) -> Session:
    try:
        with without_reference_tier():
            return compile(model, backend, threads=threads, shapes=shapes)
    except Unsupported:
        if original() is None:
            return compile(model, backend, threads=threads, shapes=shapes)
    # The first turn gives the unknown operators' results their types. The second takes what could not be expanded.
    options = {"onnxruntime_operators": "missing", "onnxruntime_threads": threads or 0}
    session = compile(model, ["onnxruntime", backend, "onnxruntime"], threads=threads, shapes=shapes, options=options)
    delegated = {node: plugin for node, plugin in session._state().engine.plugins.items() if plugin.tier == "delegate"}
    if nodes := [name for plugin in delegated.values() for name in plugin.nodes]:
        kinds = ", ".join(sorted({kind for node in delegated for kind in node.op.attributes.get("operators", ())}))
        others = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        tell(f"ONNX Runtime runs what graphweld lacks, {kinds}: node {nodes[0]!r}{others}")
    return session


def _model_and_shapes(source: Any, options: SessionOptions, native: Any) -> tuple[Any, Any]:
    if native is not None:  # before a missing data file hides that the options supply it
        refuse_external_data(native)
    external = ExternalData(options._external_initializers, options._files, options._entries.get(DATA_FOLDER_ENTRY))
    # A file that is compiled as it is may have its program in the cache, and then it is never parsed.
    file = None if external.tensors or external.files or options.optimized_model_filepath else open_model_file(source)
    model: Any = file or formats.load_with(external, source)
    names, axes, _ = file.outline if file else outline_of(model)
    if native is not None:
        add_hidden_settings(options, native, names, {axis for shape in axes.values() for axis in shape if axis})
    if unknown := options._external_initializers.keys() - set(names):
        raise GraphweldError(f"add_external_initializers names {min(unknown)!r}, which the model does not have")
    if replacements := {**options._external_initializers, **options._initializers}:
        model = _with_initializers(file.load() if file else model, replacements)
    if not options._axis_sizes and not options._denotation_sizes:
        return model, None
    return model, {name: [axis and _size_of(*axis, options) for axis in shape] for name, shape in axes.items()}


def _open_compiled(path: Any, options: SessionOptions, native: Any) -> Session:
    threads = options.intra_op_num_threads or None
    if native is not None:
        refuse_external_data(native)
    session = compile(path, threads=threads)
    shapes = {port.name: port.shape for port in session.inputs if port.shape and not port.containers}
    named = {axis for shape in shapes.values() for axis in shape if isinstance(axis, str)}
    if native is not None:
        add_hidden_settings(options, native, session._constant_names, [(name, "") for name in named])
    if options._initializers or options._external_initializers or options._files or options._denotation_sizes:
        raise GraphweldError(
            f"{path} is compiled, so it takes no other initializers and has no denotations. Open the original model"
        )
    if sizes := {name: size for name, size in options._axis_sizes.items() if name in named}:
        fixed: dict[str, Any] = {name: [sizes.get(str(axis)) for axis in shape] for name, shape in shapes.items()}
        return compile(path, threads=threads, shapes=fixed)
    return session


def _size_of(name: str, denotation: str, options: SessionOptions) -> int | None:
    return options._axis_sizes.get(name, options._denotation_sizes.get(denotation.lower()))


def _with_initializers(model: ir.Model, arrays: Mapping[str, np.ndarray]) -> ir.Model:
    """As in ONNX Runtime, a name that the model lacks is passed over, so that several models can share the options."""
    import onnx_ir as ir

    from graphweld.graph.copying import copy_model
    from graphweld.graph.plain import to_tensor
    from graphweld.graph.queries import constant_of, named_constants

    model = copy_model(model)
    for value in named_constants(model):
        if (new := arrays.get(value.name or "")) is None:
            continue
        tensor, node = to_tensor(new), value.producer()
        old = value.const_value if node is None else to_tensor(np.asarray(constant_of(value)))
        if old is not None and (old.dtype, old.shape) != (tensor.dtype, tensor.shape):
            raise Mistake(
                f"initializer {value.name!r} is {old.dtype} {old.shape}, "
                f"but the session options give {tensor.dtype} {tensor.shape}"
            )
        tensor.name, value.const_value = value.name, tensor
        if node is not None:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)
    return model
