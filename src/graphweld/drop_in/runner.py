"""Runs a model in graphweld, and in ONNX Runtime where graphweld cannot."""

import glob
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from graphweld.drop_in.descriptions import Description, describe
from graphweld.drop_in.errors import Mistake, also_as
from graphweld.drop_in.native_options import is_native, refuse_adapters
from graphweld.drop_in.opening import open_session, settings_of
from graphweld.drop_in.options import CPU_PROVIDER
from graphweld.drop_in.original import open_original, original
from graphweld.drop_in.profiling import Profile
from graphweld.drop_in.terminating import obeying
from graphweld.drop_in.values import unwrapped
from graphweld.errors import GraphweldError, warn
from graphweld.formats.onnx import OutsideFolder
from graphweld.runtime.compiled import is_compiled
from graphweld.runtime.feeds import BadFeed, MissingFeed
from graphweld.runtime.session import Session

# ONNX Runtime's kernels fail with any of these.
_RUN_ERRORS = ("Fail", "InvalidArgument", "RuntimeException")


class Runner:
    """`session` is graphweld's, if it can open the model. `fallback` is ONNX Runtime's, once that has been needed.

    `options` are either library's. `devices` are providers and their options, which only ONNX Runtime can serve.
    """

    def __init__(self, source: Any, options: Any, devices: Sequence[Any] = ()) -> None:
        self.source, self.settings = source, settings_of(options)
        self.session: Session | None = None
        self.fallback: Any = None
        self._stamps, self._has_warned = _stamps(source), False
        self._profile = Profile(self.settings.profile_file_prefix) if self.settings.enable_profiling else None
        self.profile_began = self._profile.began if self._profile else 0
        try:
            if devices:
                raise GraphweldError("graphweld runs only on the CPU")
            self.session = open_session(source, self.settings, options)
        except GraphweldError as error:
            self._hand_over(error, options, devices or [[CPU_PROVIDER]])
        if self.session is not None:
            self.description = describe(self.session)
            if isinstance(source, str) and os.path.exists(source):
                self.source = os.path.abspath(source)
        self._output_names = dict.fromkeys(port.name for port in self.description.outputs)
        if self._profile is not None:
            self._profile.add_span("session_initialization", self._profile.began, time.time_ns())
            self._write_profile = weakref.finalize(self, self._profile.write)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], options: Any) -> list[Any]:
        session = self.session
        if session is None:
            return self._run_fallback(output_names, feeds, options)
        names = None if output_names is None else self._checked(output_names)
        try:
            if options is None and self._profile is None:
                results = session.run(feeds)
            else:
                results = self._run_closely(session, feeds, options)
        except BadFeed as error:
            kinds = (ValueError,) if isinstance(error, MissingFeed) else (RuntimeError,)
            raise also_as(error, "InvalidArgument", *kinds) from None
        except GraphweldError as error:
            return self._try_again(error, names, feeds, options)
        return [results[name] for name in names] if names else list(results.values())

    def end_profiling(self) -> str:
        if self.session is None:
            return str(self.fallback.end_profiling())
        profile, self._profile = self._profile, None
        return "" if profile is None else self._write_profile() or ""

    def _checked(self, output_names: Sequence[str]) -> list[str]:
        if isinstance(output_names, str):
            raise also_as(f"output_names must be a list, as in [{output_names!r}]", TypeError)
        names = list(output_names)
        for name in names:
            if name not in self._output_names:
                known = ", ".join(self._output_names)
                raise also_as(f"the model has no output {name!r}. Its outputs are: {known}", "InvalidArgument")
        return names

    def _run_closely(self, session: Session, feeds: Mapping[str, Any], options: Any) -> dict[str, Any]:
        began, profile = time.time_ns(), self._profile
        if options is None:
            results = session.run(feeds)
        elif options.terminate:
            raise GraphweldError("the run was refused, because its options have terminate set")
        else:
            if self.description.overridable and is_native(options):
                refuse_adapters(options)
            with obeying(options):
                results = session.run(feeds)
        if profile is not None:
            profile.add_span("model_run", began, time.time_ns())
            profile.add_steps(began, session._timed_steps(feeds))
        return results

    def _hand_over(self, error: GraphweldError, options: Any, providers: Sequence[Any]) -> None:
        is_final = is_compiled(self.source) or isinstance(error, Mistake) or isinstance(error.__cause__, OutsideFolder)
        classes = None if is_final else original()
        if classes is None:
            raise also_as(error, "Fail") from error.__cause__
        try:
            self.fallback = theirs = open_original(classes, self.source, options, *providers)
        except Exception as refusal:  # its errors share no base class
            raise also_as(error, type(refusal)) from refusal
        self._profile = None
        self.description = Description(
            theirs.get_inputs(), theirs.get_overridable_initializers(), theirs.get_outputs(), theirs.get_modelmeta()
        )
        message = f"ONNX Runtime runs this whole model, because {getattr(error, 'problem', error)}"
        warn(message)

    def _try_again(self, error: GraphweldError, names: list[str] | None, feeds: Mapping[str, Any], options: Any) -> Any:
        """Some variants of an operator show only in a run."""
        if options is not None and options.terminate:
            raise also_as(error, "Fail") from None
        # A model object may have been edited since, and a file replaced.
        classes = original() if isinstance(self.source, str | bytes) and not is_compiled(self.source) else None
        if classes is None or (self.fallback is None and _stamps(self.source) != self._stamps):
            raise also_as(error, *_RUN_ERRORS) from error.__cause__
        try:
            if self.fallback is None:
                quiet = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}
                settings = self.settings._copy(**quiet)
                self.fallback = open_original(classes, self.source, settings, [CPU_PROVIDER], enable_fallback=0)
            results = self._run_fallback(names, feeds, options)
        except Exception:
            raise also_as(error, *_RUN_ERRORS) from error.__cause__
        if not self._has_warned:
            self._has_warned = True
            message = f"ONNX Runtime takes the runs that graphweld cannot do, such as this: {error}"
            warn(message)
        return results

    def _run_fallback(self, names: Sequence[str] | None, feeds: Mapping[str, Any], options: Any) -> list[Any]:
        if options is not None and not is_native(options):
            if options.terminate:
                raise also_as("the run was refused, because its options have terminate set", "Fail")
            options = None
        plain = {name: value if is_native(value) else unwrapped(value) for name, value in feeds.items()}
        try:
            return list(self.fallback.run(names, plain, options))
        except Exception as error:
            raise also_as(error, type(error)) from error


def _stamps(source: Any) -> list[tuple[int, ...]]:
    """These change when the model's file does, or the data files that are named after it."""
    if not isinstance(source, str):
        return []
    statuses = (os.stat(path) for path in sorted(glob.glob(f"{glob.escape(source)}*")) if os.path.exists(path))
    return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]
