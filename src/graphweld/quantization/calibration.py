"""Two passes over the samples: one for each channel's statistics, and one to choose the ranges."""

from collections.abc import Iterator, Sequence

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.quantization import ranges
from graphweld.quantization.observing import Observer
from graphweld.quantization.options import Collector, Options
from graphweld.quantization.plan import Site
from graphweld.quantization.samples import Samples
from graphweld.quantization.scales import Range
from graphweld.quantization.smoothing import choose_divisors
from graphweld.quantization.statistics import ChannelStatistics, Histogram
from graphweld.quantization.table import Entry, Table, checked_range

_LARGEST = float(np.finfo(np.float32).max)


def calibrate(sites: Sequence[Site], observer: Observer, samples: Samples, options: Options) -> Table:
    statistics, count = _measure_channels(sites, observer, samples)
    divisors = {site.name: _divisors(site, statistics[site.name], options) for site in sites}
    chosen = {name: _extremes(statistics[name], divisors[name]) for name in statistics}
    if isinstance(options.method, Collector):
        chosen = _ask_collector(options.method, sites, _smoothed(observer, samples, divisors))
    elif histograms := {site.name: Histogram(*chosen[site.name]) for site in sites if _may_clip(site, options)}:
        for name, array in _smoothed(observer, samples, {name: divisors[name] for name in histograms}):
            histograms[name].add(array)
        chosen |= {name: _choose_range(histogram, options) for name, histogram in histograms.items()}
    entries = {}
    for name, channels in statistics.items():
        means = channels.mean.astype(np.float32) if channels.axis is not None and channels.count else None
        room = channels.headroom(divisors[name] is not None) if options.method == "auto" else 1.0
        low, high = np.clip(np.multiply(chosen[name], room), -_LARGEST, _LARGEST).tolist()
        entries[name] = Entry((low, high), means, divisors[name])
    return Table(options.method_name, count, entries)


def _measure_channels(
    sites: Sequence[Site], observer: Observer, samples: Samples
) -> tuple[dict[str, ChannelStatistics], int]:
    statistics = {site.name: ChannelStatistics(site.axis) for site in sites}
    count = 0
    for label, feeds in samples.read("measuring channels"):
        count += 1
        tensors = observer.run(label, feeds)
        for name, channels in statistics.items():
            with np.errstate(all="ignore"):
                channels.add(tensors[name])
            if not np.isfinite(channels.low).all() or not np.isfinite(channels.high).all():
                raise GraphweldError(f"{label}: tensor {name!r} holds NaN or infinity, so it has no range")
    if statistics and not any(channels.count for channels in statistics.values()):
        raise GraphweldError(f"the {samples.title} data is empty: its arrays have no elements")
    return statistics, count


def _divisors(site: Site, channels: ChannelStatistics, options: Options) -> np.ndarray | None:
    if options.smoothing is False or not site.smoothable:
        return None
    strength = None if options.smoothing is True else float(options.smoothing)
    return choose_divisors(channels, site.layers, strength, options.per_channel)


def _may_clip(site: Site, options: Options) -> bool:
    """In transformers the outliers carry meaning: clipping them more than doubled MiniLM's loss."""
    return not site.smoothable if options.method == "auto" else options.method != "minmax"


def _extremes(channels: ChannelStatistics, divisors: np.ndarray | None) -> Range:
    by = 1.0 if divisors is None else divisors
    return float((channels.low / by).min()), float((channels.high / by).max())


def _smoothed(
    observer: Observer, samples: Samples, divisors: dict[str, np.ndarray | None]
) -> Iterator[tuple[str, np.ndarray]]:
    for label, feeds in samples.read("choosing ranges"):
        tensors = observer.run(label, feeds)
        for name, by in divisors.items():
            if tensors[name].size:
                yield name, tensors[name] if by is None else tensors[name] / by


def _choose_range(histogram: Histogram, options: Options) -> Range:
    if not histogram.counts.any():
        return histogram.low, histogram.high
    if options.method == "percentile":
        return ranges.percentile_range(histogram, options.percentile)
    return ranges.entropy_range(histogram) if options.method == "entropy" else ranges.least_squares_range(histogram)


def _ask_collector(
    collector: Collector, sites: Sequence[Site], tensors: Iterator[tuple[str, np.ndarray]]
) -> dict[str, Range]:
    operators = {site.name: node.op_type if (node := site.value.producer()) else "Input" for site in sites}
    if hasattr(collector, "start"):
        collector.start(list(operators))
    for name, array in tensors:
        collector.collect(name, operators[name], array)
    answers, chosen = collector.ranges(), {}
    for name in operators:
        try:
            chosen[name] = checked_range(answers[name])
        except (LookupError, TypeError, ValueError) as error:
            raise GraphweldError(f"the collector gave no usable range for tensor {name!r}: {error!r}") from error
    return chosen
