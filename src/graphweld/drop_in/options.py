"""ONNX Runtime's option classes and module functions, so that `import graphweld as ort` works."""

import copy
import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.threads.cancelling import StopFlag

CPU_PROVIDER = "CPUExecutionProvider"

# ONNX Runtime's other configuration entries choose how it runs a model, or allow it to round more coarsely.
DATA_FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
REFUSED_ENTRIES = {
    "optimization.enable_gelu_approximation": "1",
    "session.load_model_format": "ORT",
    "session.save_model_format": "ORT",
}
READ_ENTRIES = (DATA_FOLDER_ENTRY, *REFUSED_ENTRIES)


class GraphOptimizationLevel(enum.IntEnum):
    """`ORT_DISABLE_ALL` switches fusion off. The other levels are all the same."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and ignored: graphweld decides which nodes run side by side."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """The first three fields, profiling and the methods take effect. The rest cannot change an answer."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _axis_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denotation_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _libraries: list[str] = field(default_factory=list, init=False, repr=False)

    def add_initializer(self, name: str, value: Any) -> None:
        """`value` is an array or an `OrtValue`, and is copied."""
        self._initializers[name] = _copied(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        if len(names) != len(values):
            raise GraphweldError(f"add_external_initializers got {len(names)} names and {len(values)} values")
        self._external_initializers.update(zip(names, map(_copied, values), strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise GraphweldError("each file in memory needs a name, a buffer and a length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(memoryview(buffer))[:length]

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denotation_sizes[denotation.lower()] = size

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._axis_sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise GraphweldError(f"the session options have no entry {key!r}")
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> None:
        """Only ONNX Runtime can load it, and so runs any model that needs it."""
        self._libraries.append(path)

    def _copy(self, **changes: Any) -> Self:
        copied = copy.copy(self)
        for name in (item.name for item in dataclasses.fields(self)):
            setattr(copied, name, changes[name] if name in changes else copy.copy(getattr(self, name)))
        return copied


def _copied(value: Any) -> np.ndarray:
    return np.array(value.numpy() if hasattr(value, "numpy") else value, order="C")


class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options. The rest is ignored."""

    __slots__ = ("_stop", "log_severity_level", "log_verbosity_level", "logid", "only_execute_path_to_fetches")

    def __init__(
        self,
        terminate: bool = False,
        only_execute_path_to_fetches: bool = False,
        log_severity_level: int = -1,
        log_verbosity_level: int = 0,
        logid: str = "",
    ) -> None:
        self._stop = StopFlag()
        self.terminate = terminate
        self.only_execute_path_to_fetches = only_execute_path_to_fetches
        self.log_severity_level, self.log_verbosity_level, self.logid = log_severity_level, log_verbosity_level, logid

    @property
    def terminate(self) -> bool:
        return self._stop.raised

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._stop.raised = value

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Accepted and ignored."""

    def add_active_adapter(self, adapter: object) -> None:
        raise GraphweldError("graphweld takes no adapters; give their weights as inputs instead")


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def disable_telemetry_events() -> None:
    """Does nothing, since graphweld has no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """Does nothing, since graphweld keeps no log. Filter `GraphweldWarning` instead."""
