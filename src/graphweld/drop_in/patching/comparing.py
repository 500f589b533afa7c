"""A session that is ONNX Runtime's in every way, and also gives each run to graphweld."""

import os
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from onnxruntime.capi import onnxruntime_inference_collection as classes

from graphweld.drop_in.opening import open_session, settings_of
from graphweld.drop_in.patching.recording import SessionOptions
from graphweld.drop_in.patching.trials import trial_of
from graphweld.runtime.session import Session

# Otherwise its idle threads spin on through graphweld's run, and make that seem slower.
_STOP_SPINNING = "session.force_spinning_stop"


class ComparingSession(classes.InferenceSession):
    """Nothing that goes wrong in graphweld reaches the caller. It goes into the report."""

    def __init__(self, path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if isinstance(options, SessionOptions) and _STOP_SPINNING not in options.graphweld_record._entries:
            options.add_session_config_entry(_STOP_SPINNING, "1")
        super().__init__(path_or_bytes, options, *arguments, **keywords)
        if isinstance(path_or_bytes, bytes):
            source: str | bytes = path_or_bytes
            self.__name = f"{self.get_modelmeta().graph_name} (bytes, CRC {zlib.crc32(path_or_bytes):08x})"
        else:
            source = self.__name = os.fsdecode(path_or_bytes)
        self.__session: Session | None = None
        self.__is_warm = False
        trial = trial_of(self.__name)
        try:
            settings = settings_of(options)._copy(optimized_model_filepath="")
            self.__session = open_session(source, settings, options, trial.note)
        except Exception as error:
            trial.note(f"graphweld cannot open it: {getattr(error, 'problem', error)}")

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        began = time.perf_counter()
        expected = super().run(output_names, input_feed, run_options)
        between = time.perf_counter()
        if self.__session is not None:
            trial = trial_of(self.__name)
            try:
                results = self.__session.run(input_feed)
                seconds = between - began, time.perf_counter() - between
                actual = [results[name] for name in output_names or results]
                trial.add_run(actual, list(expected), *seconds, is_first=not self.__is_warm)
                self.__is_warm = True
            except Exception as error:
                trial.note(f"graphweld failed on a run: {error}")
        return expected

    def run_with_iobinding(self, *arguments: Any, **keywords: Any) -> Any:
        trial_of(self.__name).note("runs with I/O binding are not compared")
        return super().run_with_iobinding(*arguments, **keywords)

    def run_with_ort_values(self, *arguments: Any, **keywords: Any) -> Any:
        trial_of(self.__name).note("runs with OrtValues are not compared")
        return super().run_with_ort_values(*arguments, **keywords)

    def run_async(self, *arguments: Any, **keywords: Any) -> Any:
        trial_of(self.__name).note("asynchronous runs are not compared")
        return super().run_async(*arguments, **keywords)
