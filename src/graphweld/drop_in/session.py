"""A stand-in for `onnxruntime.InferenceSession`."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphweld.drop_in.binding import IOBinding, serve_our_sessions
from graphweld.drop_in.descriptions import ModelMetadata, NodeArg
from graphweld.drop_in.errors import also_as
from graphweld.drop_in.options import CPU_PROVIDER, SessionOptions
from graphweld.drop_in.original import imported_original, is_replaced, original
from graphweld.drop_in.runner import Runner
from graphweld.drop_in.values import unwrapped, wrapped
from graphweld.errors import GraphweldError, warn

_HARMLESS_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
# ONNX Runtime lists the Azure provider as available everywhere, and callers pass that list on.
_NO_DEVICE = (CPU_PROVIDER, "AzureExecutionProvider")
_DESCRIPTION = ("_inputs_meta", "_overridable_initializers", "_outputs_meta", "_model_meta")

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class InferenceSession:
    """Takes what `graphweld.compile` takes as a model, and either library's `SessionOptions`.

    Its private attributes, but for `_runner`, are ONNX Runtime's own, because clients read them.
    """

    _inputs_meta: list[NodeArg]
    _overridable_initializers: list[NodeArg]
    _outputs_meta: list[NodeArg]
    _model_meta: ModelMetadata

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        if unknown := sorted(keywords.keys() - _HARMLESS_KEYWORDS):
            problem = f"InferenceSession has no argument {unknown[0]!r}"
            if not is_replaced():
                raise GraphweldError(
                    f"{problem}. It takes sess_options, providers and provider_options; "
                    "for graphweld's own settings, use compile"
                )
            warn(f"{problem}, so it is ignored, as in ONNX Runtime")
        source = os.fsdecode(path_or_bytes) if isinstance(path_or_bytes, os.PathLike) else path_or_bytes
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = self._sess_options_initial = SessionOptions() if sess_options is None else sess_options
        self.__open(source, self._sess_options, _devices(providers, provider_options))

    def __open(self, source: Any, options: Any, devices: Sequence[Any]) -> None:
        if (classes := imported_original()) and is_replaced():
            serve_our_sessions(classes)
        self._runner = runner = Runner(source, options, devices)
        vars(self).update(zip(_DESCRIPTION, runner.description, strict=True))
        self._providers = runner.fallback.get_providers() if devices else [CPU_PROVIDER]
        self._provider_options = runner.fallback.get_provider_options() if devices else {CPU_PROVIDER: {}}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs, or all of them for None."""
        return self._runner.run(output_names, input_feed, run_options)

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
                results, message = self._runner.run(output_names, input_feed, run_options), ""
            except GraphweldError as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._providers != [CPU_PROVIDER]:
            return list(self._runner.fallback.run_with_ort_values(output_names, input_dict_ort_values, run_options))
        feeds = {name: unwrapped(value) for name, value in input_dict_ort_values.items()}
        return [wrapped(result) for result in self._runner.run(output_names, feeds, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            iobinding._run(lambda names, feeds: self._runner.run(names, feeds, run_options))
        elif self._runner.session is None:
            self._runner.fallback.run_with_iobinding(iobinding, run_options)
        else:
            raise also_as("the binding belongs to another session; get one from io_binding()", ValueError)

    def end_profiling(self) -> str:
        """Write the trace and return its path, or the empty string if profiling is off."""
        return self._runner.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._runner.profile_began

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return dict(self._provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        devices = _devices(providers, provider_options)
        if devices or self._providers != [CPU_PROVIDER]:
            self.__open(self._runner.source, self._sess_options, devices)

    def disable_fallback(self) -> None:
        """Does nothing: it is about providers that fail."""

    def enable_fallback(self) -> None:
        """Does nothing: it is about providers that fail."""

    def __getstate__(self) -> dict[str, Any]:
        """The path or bytes and the options, from which the model is opened again."""
        runner = self._runner
        if runner.session is None and not isinstance(self._sess_options, SessionOptions):
            raise TypeError("a session that ONNX Runtime runs with its own SessionOptions cannot be pickled")
        state = {name: value for name, value in vars(self).items() if name not in _DESCRIPTION}
        options = runner.settings._copy(optimized_model_filepath="")
        return {**state, "_sess_options": options, "_sess_options_initial": options, "_runner": runner.source}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self.__open(state["_runner"], self._sess_options, _devices(list(self._provider_options.items()), None))


def _devices(providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None) -> list[Any]:
    """Both arguments, if they ask for a device that ONNX Runtime has. Any other gets a warning, as it does there."""
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = [provider[0] if isinstance(provider, tuple | list) else provider for provider in listed]
    others = [str(name) for name in names if name not in _NO_DEVICE]
    if others and (classes := original()) and set(others).intersection(classes.C.get_available_providers()):
        return [listed, provider_options]
    if others:
        warn(f"graphweld runs on the CPU, not on {', '.join(others)}")
    return []
