"""The real ONNX Runtime, by names that outlast a swap or a patch."""

import importlib
import sys
from types import ModuleType
from typing import Any

from graphweld.drop_in.options import SessionOptions

_PLAIN_OPTIONS = ("intra_op_num_threads", "inter_op_num_threads", "log_severity_level", "optimized_model_filepath")


def original() -> ModuleType | None:
    """The module of its Python classes, if it is installed. The extension module is this one's `C`."""
    try:
        return importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    except ImportError:
        return None


def imported_original() -> ModuleType | None:
    return sys.modules.get("onnxruntime.capi.onnxruntime_inference_collection")


def is_replaced() -> bool:
    """Whether `onnxruntime.InferenceSession` has been swapped or patched, so that callers take us for ONNX Runtime."""
    classes = imported_original()
    return classes is not None and sys.modules["onnxruntime"].InferenceSession is not classes.InferenceSession


def open_original(classes: ModuleType, source: Any, options: Any, *providers: Any, **keywords: Any) -> Any:
    """`options` are either library's."""
    values: list[Any] = []
    if isinstance(options, SessionOptions):
        options = _native_options(classes, options, values)
    session = classes.InferenceSession(_serialized(source), options, *providers, **keywords)
    session.borrowed_initializers = values  # the options do not keep them alive
    return session


def _serialized(source: Any) -> Any:
    if isinstance(source, str | bytes | bytearray | memoryview):
        return source if isinstance(source, str) else bytes(source)
    import onnx_ir as ir

    return (ir.to_proto(source) if isinstance(source, ir.Model) else source).SerializeToString()


def _native_options(classes: ModuleType, options: SessionOptions, values: list[Any]) -> Any:
    def as_value(array: Any) -> Any:
        values.append(classes.OrtValue.ortvalue_from_numpy(array))
        return values[-1]

    native = classes.C.SessionOptions()
    for name in (*_PLAIN_OPTIONS, "enable_profiling", "profile_file_prefix"):
        setattr(native, name, getattr(options, name))
    native.graph_optimization_level = classes.C.GraphOptimizationLevel(int(options.graph_optimization_level))
    for key, value in options._entries.items():
        native.add_session_config_entry(key, value)
    for name, size in options._axis_sizes.items():
        native.add_free_dimension_override_by_name(name, size)
    for denotation, size in options._denotation_sizes.items():
        native.add_free_dimension_override_by_denotation(denotation, size)
    for name, array in options._initializers.items():
        native.add_initializer(name, as_value(array))
    if arrays := options._external_initializers:
        native.add_external_initializers(list(arrays), list(map(as_value, arrays.values())))
    if files := options._files:
        values += files.values()
        native.add_external_initializers_from_files_in_memory(
            list(files), list(files.values()), list(map(len, files.values()))
        )
    for path in options._libraries:
        native.register_custom_ops_library(path)
    return native
