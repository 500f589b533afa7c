"""Turns the shared options into a model, a session and its inputs."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import graphweld
from graphweld import formats
from graphweld.cli.options import session_settings
from graphweld.report.table import format_inputs

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir


def is_compiled(arguments: argparse.Namespace) -> bool:
    from graphweld.runtime import compiled

    return compiled.is_compiled(arguments.model)


def is_mxnet(arguments: argparse.Namespace) -> bool:
    return formats.is_mxnet_source(arguments.model) or arguments.params is not None or arguments.epoch is not None


def load_model(arguments: argparse.Namespace, pin_shapes: bool = False, opset: int | None = None) -> ir.Model:
    """`--shape` describes the data, so axes stay free unless `pin_shapes`, or the file is MXNet's and has none.

    An MXNet model gets the ranks of `--input`, and keeps the values of `--outputs`.
    """
    from graphweld.formats.mxnet.retranslation import fitted_to_feeds, inferred_ranks

    shapes = dict(arguments.shape) if pin_shapes or is_mxnet(arguments) else None
    source = arguments.model
    if is_compiled(arguments):
        from graphweld.runtime.compiled import portable_model

        source = portable_model(source)
    weights, outputs = (arguments.params, arguments.epoch), getattr(arguments, "outputs", None) or ()
    model = formats.load_with(formats.ExternalData(), source, *weights, shapes or None, opset, outputs)
    has_arrays = "seed" in arguments and arguments.input is not None  # that of `batch` is a folder of tables
    return fitted_to_feeds(model, read_feeds(arguments, model)) if has_arrays and inferred_ranks(model) else model


def as_plain_file(arguments: argparse.Namespace, model: ir.Model, folder: str) -> str:
    """An ONNX file of the model, for another process. It is written in `folder` unless MODEL is one."""
    if not (is_mxnet(arguments) or is_compiled(arguments) or formats.hub.is_address(arguments.model)):
        return str(arguments.model)
    formats.save(model, f"{folder}/model.onnx")
    return f"{folder}/model.onnx"


def open_session(arguments: argparse.Namespace, model: ir.Model | None = None, **overrides: Any) -> Any:
    """`model` saves loading it again."""
    if is_mxnet(arguments):
        model = model or load_model(arguments)
    source = arguments.model if model is None or is_compiled(arguments) else model
    return graphweld.compile(source, **session_settings(arguments) | overrides)


@contextlib.contextmanager
def blaming_seeded_data(arguments: argparse.Namespace, feeds: dict[str, np.ndarray]) -> Iterator[None]:
    """Around a run: if it fails on made-up data, say that the data may be the cause."""
    try:
        yield
    except graphweld.GraphweldError as error:
        if arguments.input is not None or not feeds:
            raise
        advice = f"The inputs were seeded ({format_inputs(feeds)}). Choose others with --shape or --input."
        raise graphweld.GraphweldError(f"{error}\n{advice}") from error


def read_feeds(arguments: argparse.Namespace, model: ir.Model | None = None) -> dict[str, np.ndarray]:
    """The arrays of `--input`, or else seeded ones."""
    from graphweld.formats.arrays import read_arrays
    from graphweld.report.samples import required_inputs, sample_feeds

    if arguments.input is None:
        return sample_feeds(model or load_model(arguments), dict(arguments.shape), arguments.seed)
    arrays = read_arrays(arguments.input)
    if isinstance(arrays, dict):
        return arrays
    names = [str(value.name) for value in required_inputs(model or load_model(arguments))]
    if len(names) != 1:
        raise graphweld.GraphweldError(
            f"{arguments.input} holds one array, but the model's inputs are {', '.join(names)}; name them in an .npz"
        )
    return {names[0]: arrays}
