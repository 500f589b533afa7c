"""A stand-in for `onnxruntime.InferenceSession`."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.drop_in.native_options import is_native, refuse_adapters
from graphweld.drop_in.opening import open_session
from graphweld.drop_in.options import CPU_PROVIDER, RunOptions, SessionOptions
from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.runtime.program import Port

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_HARMLESS_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_NO_VERSION = 2**63 - 1  # what ONNX Runtime reports for a model that has none

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Takes what `graphweld.compile` takes as a model, and either library's `SessionOptions`."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if unknown := sorted(keywords.keys() - _HARMLESS_KEYWORDS):
            raise GraphweldError(
                f"InferenceSession has no argument {unknown[0]!r}. "
                "It takes sess_options, providers and provider_options; for graphweld's own settings, use compile"
            )
        self._options = SessionOptions() if sess_options is None else sess_options
        self.set_providers(providers)
        self._session = open_session(path_or_bytes, self._options)
        self._output_names = [port.name for port in self._session.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs, or all of them for None."""
        if run_options is not None and run_options.terminate:
            raise GraphweldError("the run was refused, because its options have terminate set")
        if run_options is not None and is_native(run_options) and any(port.optional for port in self._session.inputs):
            refuse_adapters(run_options)
        if isinstance(output_names, str):
            raise GraphweldError(f"output_names must be a list, as in [{output_names!r}]")
        names = list(() if output_names is None else output_names) or self._output_names
        for name in names:
            if name not in self._output_names:
                known = ", ".join(self._output_names)
                raise GraphweldError(f"the model has no output {name!r}. Its outputs are: {known}")
        if isinstance(run_options, RunOptions):
            with run_options._stop.watched():
                results = self._session.run(input_feed)
        else:
            results = self._session.run(input_feed)
        return [results[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, then call `callback(outputs, user_data, error)`. No error is the empty string."""

        def work() -> None:
            try:
                results, message = self.run(output_names, input_feed, run_options), ""
            except GraphweldError as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def get_inputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._session.inputs if not _has_default(port)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._session.inputs if _has_default(port)]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(port) for port in self._session.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        fields = dict(self._session._metadata)
        fields["custom_metadata_map"] = dict(fields["custom_metadata_map"])
        if fields["version"] is None:
            fields["version"] = _NO_VERSION
        return ModelMetadata(**fields)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Like a build of ONNX Runtime for the CPU, warn of any other provider and carry on without it."""
        listed = [providers] if isinstance(providers, str) else providers or ()
        names = [provider[0] if isinstance(provider, tuple | list) else provider for provider in listed]
        # ONNX Runtime lists the Azure provider as available everywhere, and callers pass that list on.
        others = [str(name) for name in names if name not in (CPU_PROVIDER, "AzureExecutionProvider")]
        if others:
            warnings.warn(f"graphweld runs on the CPU, not on {', '.join(others)}", GraphweldWarning, stacklevel=3)

    def disable_fallback(self) -> None:
        """Does nothing, since there is one provider."""

    def enable_fallback(self) -> None:
        """Does nothing, since there is one provider."""


def _has_default(port: Port) -> bool:
    return port.optional and "optional" not in port.containers


def _type_name(dtype: np.dtype | None) -> str:
    name = "undefined" if dtype is None else dtype.name
    return _ONNX_TYPE_NAMES.get(name, name).replace("_", "")


def _node_arg(port: Port) -> NodeArg:
    kind = f"tensor({_type_name(port.dtype)})"
    openings = {"sequence": "seq(", "optional": "optional(", "map": f"map({_type_name(port.key_dtype)},"}
    for container in reversed(port.containers):
        kind = f"{openings[container]}{kind})"
    return NodeArg(port.name, kind, [] if "sequence" in port.containers else list(port.shape or ()))
