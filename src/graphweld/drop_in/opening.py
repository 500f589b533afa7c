"""Compiles a model as a `SessionOptions` asks. A setting that decides the answer takes effect or is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld import formats
from graphweld.drop_in.native_options import add_hidden_settings, is_native, readable_options, refuse_external_data
from graphweld.drop_in.options import DATA_FOLDER_ENTRY, REFUSED_ENTRIES, GraphOptimizationLevel, SessionOptions
from graphweld.errors import GraphweldError
from graphweld.formats.onnx import ExternalData
from graphweld.runtime.cached.model_file import open_model_file, outline_of
from graphweld.runtime.compiled import is_compiled
from graphweld.runtime.compiler import compile, partition
from graphweld.runtime.session import Session
from graphweld.system.collector import collector_paused

if TYPE_CHECKING:
    import onnx_ir as ir


@collector_paused()
def open_session(source: Any, given: Any) -> Session:
    """`given` is either library's `SessionOptions`."""
    native = given if is_native(given) else None
    options = given if native is None else readable_options(native)
    if not isinstance(options, SessionOptions):
        raise GraphweldError(f"sess_options must be a SessionOptions, not {type(given).__name__}")
    for key, value in REFUSED_ENTRIES.items():
        if options._entries.get(key) == value:
            raise GraphweldError(f"graphweld does not support the configuration entry {key} = {value}")
    return (_open_compiled if is_compiled(source) else _open_model)(source, options, native)


def _open_model(source: Any, options: SessionOptions, native: Any) -> Session:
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
    shapes: Any = None
    if options._axis_sizes or options._denotation_sizes:
        shapes = {name: [axis and _size_of(*axis, options) for axis in shape] for name, shape in axes.items()}
    fuses = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    backend = "cpu" if fuses else "static_shape"
    if path := options.optimized_model_filepath:
        formats.save(partition(formats.load(model, shapes=shapes), backend), path)
    return compile(model, backend, threads=options.intra_op_num_threads or None, shapes=shapes)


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
            raise GraphweldError(
                f"initializer {value.name!r} is {old.dtype} {old.shape}, "
                f"but the session options give {tensor.dtype} {tensor.shape}"
            )
        tensor.name, value.const_value = value.name, tensor
        if node is not None:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)
    return model
