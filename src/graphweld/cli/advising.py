"""Chooses the options that `explain --advise` tries, and spells each as a command."""

import argparse
import dataclasses
import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from tqdm import tqdm

from graphweld.cli import loading, options
from graphweld.kernels.machine import current_machine
from graphweld.kernels.microkernels.activations import BFLOAT16
from graphweld.kernels.microkernels.table import microkernels_for
from graphweld.report.arithmetic import stored_precision
from graphweld.report.explain.advice import Option, try_options
from graphweld.report.explain.records import Advice, Explanation
from graphweld.report.race import Entrant
from graphweld.report.table import printable
from graphweld.runtime.resources import default_thread_count

_MOST_OUTPUTS_TRIED = 3
# Narrowing layers that take less of the time than this cannot gain much.
_WORTH_NARROWING = 0.1


def advise(
    arguments: argparse.Namespace, model: ir.Model, feeds: Mapping[str, Any], explanation: Explanation, is_random: bool
) -> list[Advice]:
    with tempfile.TemporaryDirectory(prefix="graphweld-advise-") as folder:
        path = loading.as_plain_file(arguments, model, folder) if loading.is_mxnet(arguments) else arguments.model
        chooser = _Chooser(arguments, path, folder)
        chosen = list(chooser.options_for(model, explanation))
        with tqdm(total=len(chosen), bar_format="{n} of {total} options tried in {elapsed} {desc}", leave=False) as bar:

            def show(done: int, title: str) -> None:
                bar.n = done
                bar.set_description_str(printable(f"- {title}" if title else ""))

            return try_options(chooser.present, chosen, feeds, is_random, arguments.seconds, show)


class _Chooser:
    def __init__(self, arguments: argparse.Namespace, path: str, folder: str) -> None:
        self._arguments, self._folder = arguments, folder
        settings = options.session_settings(arguments)
        self.present = Entrant("graphweld", "graphweld", path, settings, imports=arguments.imports)

    def options_for(self, model: ir.Model, explanation: Explanation) -> Iterator[Option]:
        """Those that are quick to try and likely to gain come first, in case the time runs out."""
        arguments = self._arguments
        floats = [step for step in explanation.steps if step.precision in ("f32", "bf16")]
        dense = [step for step in floats if step.kernel.startswith("dense")]
        in_floats, in_dense = (sum(step.share or 0 for step in steps) > _WORTH_NARROWING for steps in (floats, dense))
        if any(miss.property == "skip_padding" and "option" in miss.reason for miss in explanation.near_misses):
            skipping = self._setting("skip padding", option=[*arguments.option, ("skip_padding", True)])
            yield dataclasses.replace(skipping, note="padded positions of the outputs become zeros", blanks=True)
        outputs = arguments.outputs or [str(value.name) for value in model.graph.outputs]
        for name in outputs[:_MOST_OUTPUTS_TRIED] if len(outputs) > 1 else ():
            if options.names(name) == [name] and name.isprintable():  # others cannot be typed after --outputs
                yield self._setting(f"compute only {name}", outputs=[name])
        if in_floats and arguments.precision == "f32" and microkernels_for(current_machine(), BFLOAT16):
            yield self._setting("bf16", precision="bf16")
        if in_floats and stored_precision(model) is None:
            if arguments.input is not None:  # ranges from seeded data would not suit the real
                note = "calibrated on these inputs alone, which flatters the error: give --data more samples"
                yield self._quantizing("int8, calibrated", "int8", _valued("--data", arguments.input), note)
            yield self._quantizing("int8, with ranges taken at run time", "int8-dynamic", [])
            if in_dense:
                yield self._quantizing("4-bit weights", "4bit", ["--weight-bits", "4"])
        now, most = explanation.threads, default_thread_count()
        for threads in sorted({most, max(now // 2, 1), 1} - {now}, reverse=True):
            yield self._setting(f"{threads} thread{'s' * (threads > 1)}", threads=threads)
        if not arguments.tune and any(step.precision for step in explanation.steps):
            yield self._setting("tuned kernels", tune=True)

    def _setting(self, title: str, **changes: Any) -> Option:
        changed = argparse.Namespace(**vars(self._arguments) | changes)
        entrant = dataclasses.replace(self.present, settings=options.session_settings(changed))
        return Option(title, _spell(["bench", *_model_words(changed), *_run_words(changed)]), entrant)

    def _quantizing(self, title: str, suffix: str, words: Sequence[str], note: str = "") -> Option:
        arguments, target = self._arguments, _unused_name(self._arguments.model, suffix)
        # `quantize` would fix any shapes in the file, and only an MXNet model needs that.
        shapes = _shape_words(arguments) if loading.is_mxnet(arguments) else []
        quantize = ["quantize", *_model_words(arguments), *shapes, *words]
        quantized = argparse.Namespace(**vars(arguments) | {"model": target, "params": None, "epoch": None})
        bench = ["bench", *_model_words(quantized), *_run_words(quantized)]
        entrant = dataclasses.replace(self.present, model=f"{self._folder}/{suffix}.onnx")
        command = f"{_spell([*quantize, '-o', _as_path(target)])} && {_spell(bench)}"
        return Option(title, command, entrant, [*quantize, "--quiet", "-o", entrant.model], note)


def _unused_name(model: str, suffix: str) -> str:
    """In the working folder. Following the advice must not replace a file."""
    stem = re.sub(r"(-symbol)?\.\w+$", "", os.path.basename(model))
    name, number = f"{stem}-{suffix}.onnx", 1
    while os.path.lexists(name):
        number += 1
        name = f"{stem}-{suffix}-{number}.onnx"
    return name


def _spell(words: Sequence[str]) -> str:
    return shlex.join(["graphweld", *words])


def _as_path(name: str) -> str:
    return f"./{name}" if name.startswith("-") else name


def _valued(flag: str, *values: object) -> list[str]:
    """The flag with each value that is given, joined to one that would look like a flag itself."""
    texts = [str(value) for value in values if value is not None]
    return [word for text in texts for word in ([f"{flag}={text}"] if text.startswith("-") else [flag, text])]


def _model_words(arguments: argparse.Namespace) -> list[str]:
    weights = [*_valued("--params", arguments.params), *_valued("--epoch", arguments.epoch)]
    return [_as_path(arguments.model), *weights, *_valued("--import", *arguments.imports)]


def _shape_words(arguments: argparse.Namespace) -> list[str]:
    return _valued("--shape", *(f"{name}={'x'.join(map(str, shape))}" for name, shape in arguments.shape))


def _run_words(arguments: argparse.Namespace) -> list[str]:
    lists = {"--backend": arguments.backend, "--disable": arguments.disable, "--outputs": arguments.outputs}
    return [
        *_shape_words(arguments),
        *_valued("--input", arguments.input),
        *_valued("--seed", arguments.seed or None),
        *(word for flag, names in lists.items() if names for word in _valued(flag, ",".join(names))),
        *_valued("--option", *(f"{key}={json.dumps(value)}" for key, value in dict(arguments.option).items())),
        *_valued("--threads", arguments.threads),
        *_valued("--precision", None if arguments.precision == "f32" else arguments.precision),
        *(["--tune"] if arguments.tune else []),
    ]
