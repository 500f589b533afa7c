"""Reads a checkpoint and translates it."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.formats.mxnet.assembly import assemble_model
from graphweld.formats.mxnet.checkpoint import Checkpoint, files_beside, find_checkpoint
from graphweld.formats.mxnet.opsets import check_opset, settle_opset
from graphweld.formats.mxnet.output_names import find_output, head_names
from graphweld.formats.mxnet.params import read_params
from graphweld.formats.mxnet.ranks import lowest_fit
from graphweld.formats.mxnet.retranslation import INFERRED_RANK, offer_retranslation
from graphweld.formats.mxnet.symbol import Symbol, read_symbol
from graphweld.formats.mxnet.tensor import Tensor
from graphweld.formats.mxnet.translation import Translation
from graphweld.formats.mxnet.variables import Variable, find_variables
from graphweld.formats.mxnet.walk import NodeError, translate_graph, unsupported_operators
from graphweld.operators.sizes import Dim

Shapes = Mapping[str, Sequence[int | str | None]]

_MOST_NAMES_SHOWN = 8
_CUSTOM_ADVICE = (
    ". A Custom operator is Python code that the model's files do not hold. If only training needs it, save the symbol "
    "for inference in MXNet and load that with params= (--params), or name earlier values with outputs= (--outputs)"
)


def load(
    path: str | os.PathLike[str],
    *,
    params: str | os.PathLike[str] | None,
    epoch: int | None,
    shapes: Shapes | None,
    opset: int | None,
    outputs: Sequence[str],
) -> ir.Model:
    check_opset(opset)
    files = find_checkpoint(path, params, epoch)
    symbol = read_symbol(files.symbol)
    shapes, names = shapes or {}, head_names(symbol)
    known = {**{name: find_output(symbol, name) for name in outputs}, **dict(zip(names, symbol.heads, strict=True))}
    heads = [entry for name in outputs if (entry := known[name]) is not None]
    # As with get_internals(), what lies beyond the outputs need not work: often it serves only training.
    cut = dataclasses.replace(symbol, heads=heads) if heads else symbol
    _refuse_unsupported(files.symbol, cut)
    weights = {} if files.params is None else read_params(files.params)
    if heads and (unsupported_operators(symbol) or _missing_weights(symbol, weights, shapes)):
        symbol, names = cut, [name for name in outputs if known[name] is not None]
    _check_shapes(files.symbol, shapes, [each for each in find_variables(symbol) if each.name not in weights])
    _check_weights(files, weights, _missing_weights(symbol, weights, shapes))
    return _Job(files, symbol, tuple(names), weights, dict(shapes), opset)({}, outputs)


@dataclasses.dataclass(frozen=True)
class _Job:
    """All that a translation needs. Its model keeps it, so that another can be made without the files."""

    files: Checkpoint
    symbol: Symbol
    names: tuple[str, ...]  # of the symbol's heads
    weights: Mapping[str, np.ndarray]
    shapes: Shapes
    opset: int | None

    def __call__(self, ranks: Mapping[str, int], outputs: Sequence[str] = ()) -> ir.Model:
        inputs = {each.name for each in find_variables(self.symbol) if each.name not in self.weights}
        found = {name: find_output(self.symbol, name) for name in outputs if name not in (*self.names, *inputs)}
        inner = {name: entry for name, entry in found.items() if entry is not None}
        job = dataclasses.replace(
            self,
            symbol=dataclasses.replace(self.symbol, heads=[*self.symbol.heads, *inner.values()]),
            names=(*self.names, *inner),
            shapes={**{name: [None] * rank for name, rank in ranks.items()}, **self.shapes},
        )
        model = job._model()
        offer_retranslation(model, job)
        return model

    def _model(self) -> ir.Model:
        files, weights = self.files, self.weights
        try:
            with np.errstate(all="ignore"):
                title = files.symbol.stem.removesuffix("-symbol")
                model = _translate(title, self.symbol, self.names, weights, self.shapes)
            settle_opset(model, self.opset)
            return model
        except NodeError as error:
            stored = [f"{name} {weights[name].shape}" for name in error.weights if name in weights]
            source = f"; it reads {', '.join(stored)} from {files.params}" if stored else ""
            raise GraphweldError(f"{files.symbol}: {error}{source}") from error
        except ValueError as error:
            raise GraphweldError(f"{files.symbol}: {error}") from error


def _missing_weights(symbol: Symbol, weights: Mapping[str, np.ndarray], shapes: Shapes) -> list[str]:
    unbound = (each for each in find_variables(symbol) if each.name not in weights and each.name not in shapes)
    return [each.name for each in unbound if each.is_weight()]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _refuse_unsupported(path: Path, symbol: Symbol) -> None:
    if counts := unsupported_operators(symbol):
        listing = ", ".join(f"{name} x{count}" for name, count in counts.most_common())
        note = _CUSTOM_ADVICE if "Custom" in listing else ""
        raise GraphweldError(f"{path} has operators that graphweld does not support: {listing}{note}")


def _check_shapes(path: Path, shapes: Shapes, inputs: Sequence[Variable]) -> None:
    names = [variable.name for variable in inputs]
    for name, shape in shapes.items():
        if name not in names:
            raise GraphweldError(f"{path} has no input {name!r} to give a shape to; its inputs are {_listed(names)}")
        is_valid = isinstance(shape, Sequence | np.ndarray) and not isinstance(shape, str)
        if not is_valid or not all(isinstance(size, int | np.integer | str | None) for size in shape):
            raise GraphweldError(f"the shape of input {name!r} should be a tuple of sizes, not {shape!r}")


def _check_weights(files: Checkpoint, weights: Mapping[str, np.ndarray], missing: Sequence[str]) -> None:
    if not missing:
        return
    if files.params is not None:
        hint = ""
        if weights and all(name.startswith("#") for name in weights):
            hint = "; its arrays have no names"
        elif weights and all("." in name or name in ("weight", "bias") for name in weights):
            hint = "; it looks as if Gluon's save_parameters wrote it, and only the files from export() match a symbol"
        raise GraphweldError(f"{files.params} lacks weights that {files.symbol} needs: {_listed(missing)}{hint}")
    others = [file.name for file in files_beside(files.symbol, ".params")]
    if others or files.symbol.stem.endswith("-symbol"):
        prefix = files.symbol.stem.removesuffix("-symbol")
        raise GraphweldError(
            f"{files.symbol} needs weights ({_listed(missing)}), and no {prefix}-NNNN.params is beside it; name the "
            f"file with params= (--params){f'. The folder has {_listed(others)}' if others else ''}"
        )
    message = f"{files.symbol} has no params file, so its weights become inputs: {_listed(missing)}"
    warnings.warn(message, GraphweldWarning, stacklevel=2)


def _translate(
    name: str, symbol: Symbol, output_names: Sequence[str], weights: Mapping[str, np.ndarray], shapes: Shapes
) -> ir.Model:
    variables = find_variables(symbol)
    free = [each for each in variables if each.name not in weights and each.name not in shapes]

    def attempt(ranks: Mapping[str, int], with_preferences: bool) -> ir.Model:
        translation = Translation(symbol.numpy_shapes, frozenset(ranks if with_preferences else ()))
        named: dict[str, Dim] = {}
        given: dict[int, Tensor] = {}
        inputs = []
        for variable in variables:
            if variable.name in weights:
                tensor = translation.constant(weights[variable.name], name=variable.name)
            else:
                shape = shapes[variable.name] if variable.name in shapes else [None] * ranks[variable.name]
                tensor = translation.input(
                    variable.name, variable.dtype(weights), [_size(translation, size, named) for size in shape]
                )
                if variable.name in ranks:
                    tensor.value.metadata_props[INFERRED_RANK] = "1"
                inputs.append(tensor)
            given.update(dict.fromkeys(variable.indices, tensor))
        outputs = list(zip(output_names, translate_graph(translation, symbol, given), strict=True))
        return assemble_model(
            translation, name or "mxnet", inputs, outputs, {size: text for text, size in named.items()}
        )

    lowest = {each.name: each.lowest_rank() for each in free}
    if free:
        try:
            return lowest_fit(
                lambda ranks: attempt(ranks, True),
                {each.name: each.hinted_rank() or lowest[each.name] for each in free},
            )
        except NodeError as error:
            if error.suspects is None:
                raise
    return lowest_fit(lambda ranks: attempt(ranks, False), lowest)


def _size(translation: Translation, size: int | str | None, named: dict[str, Dim]) -> Dim | None:
    if isinstance(size, str):
        return named.setdefault(size, translation.unknown())
    return None if size is None or size < 0 else int(size)
