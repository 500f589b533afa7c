"""Finds out what ONNX Runtime's own option objects hold.

They have no getters for initializers, dimension overrides or adapters. So ONNX Runtime is asked to apply them to
a probe: a model without nodes, that has the real model's names.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from graphweld.drop_in.options import READ_ENTRIES, GraphOptimizationLevel, SessionOptions
from graphweld.errors import GraphweldError

# The probe must write no file, start no thread and log nothing.
_QUIET = {
    "optimized_model_filepath": "",
    "enable_profiling": False,
    "intra_op_num_threads": 1,
    "inter_op_num_threads": 1,
    "log_severity_level": 4,
}
_UNUSED_NAME = "graphweld probe"
_lock = threading.Lock()


def is_native(options: object) -> bool:
    return any(kind.__module__.startswith("onnxruntime.") for kind in type(options).__mro__)


def hides_settings(options: object) -> bool:
    return is_native(options) and not hasattr(options, "graphweld_record")


def readable_options(native: Any) -> SessionOptions:
    """Return what can be read without knowing the model."""
    with _lock:
        level = GraphOptimizationLevel(int(native.graph_optimization_level))
        fields = {name: getattr(native, name) for name in (*_QUIET, "profile_file_prefix")}
    record = SessionOptions() if hides_settings(native) else native.graphweld_record
    options = record._copy(graph_optimization_level=level, **fields)
    for key in READ_ENTRIES:
        with contextlib.suppress(RuntimeError):  # it has no such entry
            options.add_session_config_entry(key, native.get_session_config_entry(key))
    return options


def add_hidden_settings(
    options: SessionOptions, native: Any, initializers: Iterable[str], axes: Collection[tuple[str, str]]
) -> None:
    """Copy what `native` says of these initializers, and of these axes, each a name and a denotation."""
    names = sorted(set(initializers))
    try:
        with _quiet(native):
            session = _open_probe(native, names, axes)
        sizes = [port.shape[1] for port in session.get_inputs()]
        shapes = [(0, size if isinstance(size, int) else 1) for size in sizes]
        feeds = {port.name: np.empty(shape, "f4") for port, shape in zip(session.get_inputs(), shapes, strict=True)}
        arrays = session.run(names, feeds) if names else []
    except Exception as error:  # ONNX Runtime's have no common base
        raise _unreadable(error) from error
    for name, array in zip(names, arrays, strict=True):
        if array.shape != (0,):
            options.add_initializer(name, array)
    for (name, denotation), size in zip(axes, sizes, strict=True):
        if isinstance(size, int) and name:
            options.add_free_dimension_override_by_name(name, size)
        elif isinstance(size, int):
            options.add_free_dimension_override_by_denotation(denotation, size)


def refuse_external_data(native: Any) -> None:
    """The probe has external data that exists nowhere, and ONNX Runtime's complaint tells where it looked."""
    try:
        with _quiet(native):
            _open_probe(native, [], [], external=True)
    except Exception as error:
        if re.search("existing initializer|from the table", str(error)):
            raise _unreadable(error) from error


def _unreadable(error: Exception) -> GraphweldError:
    return GraphweldError(
        "ONNX Runtime's SessionOptions holds a setting that graphweld cannot read from it, such as external "
        f"initializers. Give that to a graphweld.SessionOptions instead. ({' '.join(str(error).split())})"
    )


def refuse_adapters(run_options: Any) -> None:
    """An adapter feeds inputs, which the probe does not have."""
    try:
        _empty_probe().run(None, {}, run_options)
    except Exception as error:
        raise GraphweldError(
            f"graphweld cannot read an adapter from RunOptions; give its weights as inputs instead. ({error})"
        ) from error


@functools.cache
def _empty_probe() -> Any:
    import onnxruntime

    options = onnxruntime.capi._pybind_state.SessionOptions()
    with _quiet(options):
        return _open_probe(options, [], [])


@contextlib.contextmanager
def _quiet(native: Any) -> Iterator[None]:
    with _lock:
        before = {name: getattr(native, name) for name in _QUIET}
        try:
            for name, value in _QUIET.items():
                setattr(native, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(native, name, value)


def _open_probe(native: Any, initializers: list[str], axes: Collection[tuple[str, str]], external: bool = False) -> Any:
    from onnx import TensorProto, helper

    # This name outlasts a swap of `onnxruntime.InferenceSession`.
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    names = [*initializers, _UNUSED_NAME]
    graph = helper.make_graph(
        [],
        "probe",
        [
            helper.make_tensor_value_info(
                f"{_UNUSED_NAME} {at}", TensorProto.FLOAT, [0, name or None], "", ["", meaning]
            )
            for at, (name, meaning) in enumerate(axes)
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names],
        [helper.make_tensor(name, TensorProto.FLOAT, [0], []) for name in names],
    )
    if external:
        tensor = graph.initializer[-1]
        tensor.dims[0], tensor.data_location = 1, TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=_UNUSED_NAME)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    return InferenceSession(model.SerializeToString(), native, ["CPUExecutionProvider"], enable_fallback=0)
