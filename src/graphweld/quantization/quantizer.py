"""`quantize`, which takes a model through folding, calibration, rewriting and the accuracy guard."""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphweld import formats
from graphweld.backends.cpu_quantize.alignment import AlignScales
from graphweld.errors import GraphweldError, GraphweldWarning
from graphweld.formats.mxnet.retranslation import fitted_to_feeds, forget_retranslation
from graphweld.graph.cleanup import remove_dead_nodes
from graphweld.graph.copying import copy_model
from graphweld.partitioner import apply_backend
from graphweld.quantization.calibration import calibrate
from graphweld.quantization.exclusions import find_excluded
from graphweld.quantization.folding import fold, restore_interface, simplify
from graphweld.quantization.guard import Guard, Metric
from graphweld.quantization.layer_errors import measure_layer
from graphweld.quantization.layers import as_layer
from graphweld.quantization.observing import Observer
from graphweld.quantization.options import Collector, Options, is_number_within
from graphweld.quantization.plan import Plan, make_plan
from graphweld.quantization.record import LayerRecord, Record, write_record
from graphweld.quantization.rewriting import Rewriter
from graphweld.quantization.samples import Feeds, Progress, Samples, open_samples
from graphweld.quantization.table import Table, load_table, save_table
from graphweld.quantization.weight_only.quantizer import quantize_weights
from graphweld.runtime.settings import as_names, thread_count

_ERROR_SAMPLES = 2


def quantize(
    model: Any,
    feeds: Iterable[Feeds] | None = None,
    max_error: float | None = None,
    *,
    weight_bits: int | None = None,
    block_size: int = 32,
    accuracy_level: int = 4,
    metric: Metric | None = None,
    validation: Iterable[Feeds] | None = None,
    method: str | Collector = "auto",
    percentile: float = 99.99,
    mode: str = "smart",
    weights: str = "per-channel",
    activations: str = "auto",
    smoothing: bool | float = True,
    bias_correction: bool = True,
    exclude: Iterable[str] = (),
    calibration: str | os.PathLike[str] | None = None,
    save_calibration: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ir.Model:
    """Return an int8 copy of `model`, as standard ONNX with QuantizeLinear and DequantizeLinear.

    weight_bits: 4 or 8 quantizes only the weights, in blocks of `block_size`, as language models want. It takes no
        samples, and writes ONNX Runtime's MatMulNBits. `accuracy_level` 4 allows 8-bit activations, and 0 does not.
    feeds: samples to calibrate with, each a dict of inputs. With none, ranges are taken at run time.
    max_error: keep the most sensitive layers in float32 until 1 - cosine is at most this on each held-out sample.
    metric: `metric(expected, actual)` scores two dicts of outputs, and `max_error` bounds its mean instead.
    validation: the held-out samples. By default, a quarter of `feeds`.
    method: "minmax", "mse", "entropy", "percentile" (see `percentile`) or a collector of your own.
        "auto" is "minmax" for the inputs of dense layers, and "mse" for the rest, widened if the data is scarce.
    mode: "smart" quantizes where it pays, and "full" wherever it can.
    weights: "per-channel" or "per-tensor".
    activations: "auto" (uint8 for a tensor that is never negative, else int8), "uint8", or symmetric "int8".
    smoothing: SmoothQuant. True picks a strength for each tensor, and a number from 0 to 1 sets it.
    bias_correction: cancel the mean error that rounding the weights causes.
    exclude: node names, patterns of names and operator types to leave in float32.
    calibration, save_calibration: a calibration table to use in place of calibrating, and where to write one.
    progress: called with the stage, the samples done and their total, or None while that is unknown.
    """
    options = Options(method, percentile, mode, weights, activations, smoothing, bias_correction)
    if weight_bits is not None:
        given = (feeds, max_error, metric, validation, calibration, save_calibration)
        if options != Options() or any(argument is not None for argument in given):
            raise GraphweldError("weight_bits takes no samples, and none of the options for quantizing activations")
        excluded_names, workers = as_names(exclude, "exclude"), thread_count(threads)
        return quantize_weights(
            formats.load(model), weight_bits, block_size, accuracy_level, excluded_names, workers, progress
        )
    if (block_size, accuracy_level) != (32, 4):
        raise GraphweldError("block_size and accuracy_level serve weight_bits, which is not given")
    _check_combination(feeds, max_error, metric, validation, calibration, save_calibration)
    original = formats.load(model)
    with contextlib.ExitStack() as stack:
        samples = None if feeds is None else stack.enter_context(open_samples(feeds, "calibration", progress))
        held_out = None if validation is None else stack.enter_context(open_samples(validation, "validation", progress))
        original, fed = _fitted(original, [source for source in (samples, held_out) if source is not None])
        if max_error is not None and held_out is None and samples is not None:
            samples, held_out = samples.split() if calibration is None else (samples, samples)

        floats = simplify(original, fed)
        excluded = find_excluded(original, floats, as_names(exclude, "exclude"))
        fold(floats)
        job = _Job(
            floats, options, excluded, None if calibration is None else load_table(calibration, original, floats)
        )
        job.calibrate(samples, threads)
        if save_calibration is not None and job.table is not None:
            save_table(job.table, original, save_calibration)
        if max_error is not None and held_out is not None:
            reference = stack.enter_context(Observer(floats, threads=threads))
            job.hold(Guard(max_error, metric, held_out, reference, threads), samples or held_out)

    quantized = job.build(job.kept)
    restore_interface(quantized, original)
    forget_retranslation(quantized)  # which holds the float weights
    write_record(quantized, job.record())
    if job.kept:
        message = f"to hold max_error={max_error:g}, these nodes stay in float32: {', '.join(job.kept)}"
        warnings.warn(message, GraphweldWarning, stacklevel=2)
    elif not job.plan(floats).nodes:
        message = "nothing was quantized: no convolution or dense layer with float32 weights qualifies"
        warnings.warn(message, GraphweldWarning, stacklevel=2)
    return quantized


def _fitted(model: ir.Model, sources: Sequence[Samples]) -> tuple[ir.Model, list[str]]:
    """The model for the ranks of the first sample, and the inputs that the samples give."""
    firsts = [source.first() for source in sources]
    return fitted_to_feeds(model, firsts[0]) if firsts else model, [name for feeds in firsts for name in feeds]


def _check_combination(
    feeds: object, max_error: object, metric: object, validation: object, calibration: object, save_calibration: object
) -> None:
    if max_error is None and (metric is not None or validation is not None):
        raise GraphweldError("metric and validation serve max_error, which is not given")
    if max_error is not None and not is_number_within(max_error, 0, math.inf):
        raise GraphweldError(f"max_error must be a number from 0 up, not {max_error!r}")
    if max_error is not None and feeds is None and validation is None:
        raise GraphweldError("max_error needs samples to be checked on: give feeds or validation")
    if metric is not None and not callable(metric):
        raise GraphweldError(f"metric must be a function of the expected and the actual outputs, not {metric!r}")
    if save_calibration is not None and feeds is None and calibration is None:
        raise GraphweldError("there is no calibration table to save, as there are no samples")
    for name, path in (("calibration", calibration), ("save_calibration", save_calibration)):
        if not isinstance(path, str | os.PathLike | None):
            raise GraphweldError(f"{name} must be the path of a table, not a {type(path).__name__}")


@dataclass
class _Job:
    """One float model on its way to int8. Each attempt works on a copy."""

    floats: ir.Model
    options: Options
    excluded: set[str]
    table: Table | None
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    kept: Sequence[str] = ()
    held_out_error: float | None = None

    def plan(self, model: ir.Model, kept: Collection[str] = ()) -> Plan:
        plan = make_plan(model, self.options.mode, {*self.excluded, *kept}, calibrated=self.table is not None)
        for site in list(plan.sites.values()):
            if self.table is not None and site.name not in self.table.entries:
                if site.layers:
                    raise GraphweldError(
                        f"the calibration table lacks tensor {site.name!r}, which node {site.layers[0].name!r} reads. "
                        "Calibrate again, or use the mode and exclusions that the table was made with"
                    )
                del plan.sites[site.value]
        return plan

    def calibrate(self, samples: Samples | None, threads: int | None) -> None:
        """Fill in the table, unless it was given or there are no samples, and each layer's error."""
        observed = []
        if samples is not None:
            fresh = self.table is None
            plan = make_plan(self.floats, self.options.mode, self.excluded, True) if fresh else self.plan(self.floats)
            sites = list(plan.sites.values())
            with Observer(self.floats, [site.name for site in sites] or None, threads) as observer:
                if fresh:
                    self.table = calibrate(sites, observer, samples, self.options)
                observed = [observer.run(*sample) for sample in samples.read("measuring errors", _ERROR_SAMPLES)]
        for layer in self.plan(self.floats).layers:
            entry = None if self.table is None else self.table.entries[layer.data.name or ""]
            self.errors[layer.name] = measure_layer(layer, entry, self.options, observed)

    def build(self, kept: Collection[str]) -> ir.Model:
        model = copy_model(self.floats)
        plan, rewriter = self.plan(model, kept), Rewriter(model, self.table, self.options)
        rewriter.round_activations(plan)
        rewriter.quantize_constants(plan)
        apply_backend(model, AlignScales(widen=True))
        remove_dead_nodes(model.graph)
        return model

    def hold(self, guard: Guard, samples: Samples) -> None:
        """Choose the nodes to keep in float32."""
        planned = [node.name or "" for node in self.plan(self.floats).nodes]
        self.held_out_error = guard.measure(self.build(()), "checking")
        if self.held_out_error > guard.max_error and self.options.mode == "full":
            self.options = dataclasses.replace(self.options, mode="smart")  # first give up what did not pay
            self.held_out_error = guard.measure(self.build(()), "checking the smart mode")
        ranked: Sequence[str] = ()
        if self.held_out_error > guard.max_error:
            probe = copy_model(self.floats)
            ranked = guard.rank(probe, self.plan(probe), self.table, self.options, samples)
            count, self.held_out_error = guard.fewest_to_keep(ranked, self.build)
            ranked = ranked[:count]
        remaining = {node.name for node in self.plan(self.floats, ranked).nodes}
        self.kept = list(dict.fromkeys([*ranked, *(name for name in planned if name not in remaining)]))

    def record(self) -> Record:
        planned, layers = set(self.plan(self.floats, self.kept).nodes), []
        for node in self.floats.graph.all_nodes():
            name = node.name or ""
            if node in planned:
                layers.append(LayerRecord(name, node.op_type, "int8", self.errors.get(name)))
            elif name in self.kept:
                layers.append(LayerRecord(name, node.op_type, "f32", self.errors.get(name), "kept for max_error"))
            elif as_layer(node) is not None:
                layers.append(LayerRecord(name, node.op_type, "f32", None, self._why_not(node)))
        method, samples = ("dynamic", 0) if self.table is None else (self.table.method, self.table.samples)
        return Record(method, samples, tuple(layers), self.held_out_error)

    def _why_not(self, node: ir.Node) -> str:
        if node.name in self.excluded:
            return "excluded"
        hidden = self.table is not None and node.graph is not self.floats.graph
        return "inside control flow, which calibration cannot see" if hidden else "would not be faster"
