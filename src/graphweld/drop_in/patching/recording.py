"""ONNX Runtime's `SessionOptions`, with a record of the settings that it never gives back."""

from collections.abc import Callable
from typing import Any

from onnxruntime.capi import _pybind_state

from graphweld.drop_in import options


def _recorded(name: str) -> Callable[..., None]:
    def method(self: "SessionOptions", *arguments: Any) -> None:
        getattr(_pybind_state.SessionOptions, name)(self, *arguments)
        getattr(self.graphweld_record, name)(*arguments)

    return method


class SessionOptions(_pybind_state.SessionOptions):
    def __init__(self) -> None:
        super().__init__()
        self.graphweld_record = options.SessionOptions()

    add_initializer = _recorded("add_initializer")
    add_external_initializers = _recorded("add_external_initializers")
    add_external_initializers_from_files_in_memory = _recorded("add_external_initializers_from_files_in_memory")
    add_free_dimension_override_by_denotation = _recorded("add_free_dimension_override_by_denotation")
    add_free_dimension_override_by_name = _recorded("add_free_dimension_override_by_name")
    add_session_config_entry = _recorded("add_session_config_entry")
    register_custom_ops_library = _recorded("register_custom_ops_library")
