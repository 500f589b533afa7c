"""`IOBinding`: inputs and outputs that are named once, and may lie in the caller's memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from graphweld.drop_in.errors import also_as
from graphweld.drop_in.runner import Runner
from graphweld.drop_in.values import OrtValue, array_at, require_cpu, unwrapped, wrapped

if TYPE_CHECKING:
    from graphweld.drop_in.session import InferenceSession


class IOBinding:
    """Inputs are read where they lie, at each run. A result is copied into the memory that is bound to it, if any."""

    def __new__(cls, session: Any) -> Any:
        runner = getattr(session, "_runner", None)
        if not isinstance(runner, Runner):
            return session.io_binding()
        if runner.session is None:  # ONNX Runtime runs this model, perhaps on another device
            return runner.fallback.io_binding()
        return super().__new__(cls)

    def __init__(self, session: InferenceSession) -> None:
        self._known_inputs = {port.name for port in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None where a run is to allocate
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._known_inputs:
            raise also_as(f"the model has no input {name!r}", RuntimeError)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise also_as(f"output {name!r}: a buffer needs its element_type and shape", ValueError)
        else:
            self._outputs[name] = wrapped(array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Those of the latest run, in the order in which they were bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [deepcopy(unwrapped(value)) for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Does nothing, since there is no device to wait for."""

    def synchronize_outputs(self) -> None:
        """Does nothing, since there is no device to wait for."""

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Any]], list[Any]]) -> None:
        if not self._outputs:
            raise also_as("bind at least one output before the run", RuntimeError)
        results = run(list(self._outputs), {name: unwrapped(value) for name, value in self._inputs.items()})
        values = []
        for (name, value), result in zip(self._outputs.items(), results, strict=True):
            if value is not None:
                target = unwrapped(value)
                if not isinstance(result, np.ndarray) or (target.dtype, target.shape) != (result.dtype, result.shape):
                    found = f"{getattr(result, 'dtype', type(result).__name__)} {getattr(result, 'shape', '')}"
                    raise also_as(
                        f"output {name!r} is {found}, but {target.dtype} {target.shape} is bound", RuntimeError
                    )
                target[...] = result
            values.append(wrapped(result) if value is None else value)
        self._results = values


def serve_our_sessions(classes: ModuleType) -> None:
    """Make ONNX Runtime's `IOBinding(session)` give one of ours for our sessions, wherever the class was imported."""

    def is_ours(session: Any) -> bool:
        return isinstance(getattr(session, "_runner", None), Runner)

    def new(kind: type, session: Any) -> Any:
        return IOBinding(session) if is_ours(session) else object.__new__(kind)

    def initialize(binding: Any, session: Any) -> None:
        if not is_ours(session):  # otherwise it is that of the fallback, and is ready
            before(binding, session)

    if "__new__" not in vars(classes.IOBinding):
        before = classes.IOBinding.__init__
        classes.IOBinding.__new__, classes.IOBinding.__init__ = staticmethod(new), initialize
