"""Runs a model on samples and shows the tensors inside it."""

from collections.abc import Iterable
from types import TracebackType

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError
from graphweld.graph.copying import copy_model
from graphweld.graph.queries import defined_values
from graphweld.quantization.samples import Feeds
from graphweld.runtime import compiler


class Observer:
    """Gives the named tensors, or by default the model's outputs."""

    def __init__(self, model: ir.Model, names: Iterable[str] | None = None, threads: int | None = None) -> None:
        if names is not None:
            model = copy_model(model)
            values = {value.name: value for value in defined_values(model.graph)}
            model.graph.outputs.clear()
            model.graph.outputs.extend(values[name] for name in names)
        self._session = compiler.compile(model, threads=threads)

    def run(self, label: str, feeds: Feeds) -> dict[str, np.ndarray]:
        try:
            return self._session.run(dict(feeds))
        except GraphweldError as error:
            raise GraphweldError(f"{label}: {error}") from error

    def __enter__(self) -> "Observer":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._session.close()
