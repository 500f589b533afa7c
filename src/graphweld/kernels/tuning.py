"""`tune=True`: measures the ways to run a layer, and remembers the fastest on disk."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from graphweld.errors import GraphweldError
from graphweld.kernels.choice import Choice
from graphweld.kernels.kernel import Declined, Kernel, operators_of
from graphweld.kernels.machine import fingerprint
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.onednn.layers import WeightedLayer
from graphweld.kernels.onednn.library import is_preferred, load_library
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Shape
from graphweld.system.cache import read_entry, write_entry

_VERSION = 1
# A layer with fewer multiply-adds takes about as long as starting it.
_HOT = 1 << 17
# A challenger must be this much faster in three rounds of four, so that noise does not choose.
_MARGIN, _QUANTILE = 0.98, 0.75
_CUTS = (-1, 1, 2)


class Race(Protocol):
    """Times kernels. Running them takes a plan, so the runtime supplies this."""

    @property
    def cold_bytes(self) -> int:
        """How much other memory is read between two runs of a layer."""

    def seconds(self, node: Node, kernels: Sequence[Kernel], shapes: Mapping[Value, Shape], order: Shape) -> np.ndarray:
        """A row for each round, and a column for each kernel. Inputs of the rank of `order` lie in that order."""


def tune(
    node: Node,
    layer: WeightedLayer,
    store: Store,
    default: Choice,
    build: Callable[[Choice], Kernel],
    race: Race,
    with_onednn: bool,
) -> Choice:
    """First the kernel and its arithmetic are chosen, and then how the winner's work is cut into tasks."""
    try:
        geometry = layer.geometry(layer.usual_input())
    except (Declined, ValueError):
        return default
    if layer.multiply_adds(geometry) < _HOT or (default.onednn and is_preferred()):
        return default
    shapes = _input_shapes(node, layer, geometry.output)
    library = load_library() if with_onednn else None
    settings = fingerprint(), library and library.identity, store.threads, store.precision, sorted(store.disabled)
    key = repr((settings, race.cold_bytes.bit_length(), _structure(node), list(shapes.values())))
    candidates = [default, *_families(layer, library is not None)]
    if (remembered := _recall(key, candidates)) is not None:
        return remembered

    def fastest(choices: Iterable[Choice]) -> Choice:
        entrants = _entrants(choices, build)
        if len(entrants) == 1:
            return entrants[0][0]
        seconds = race.seconds(node, [kernel for _, kernel in entrants], shapes, layer.order if layer.kernel else ())
        return entrants[winner(seconds)][0]

    try:
        best = fastest(candidates)
        if not best.onednn and store.threads > 1:
            best = fastest([best, *(best._replace(cuts=cuts) for cuts in _CUTS)])
    except (Declined, GraphweldError):  # the session reports it, if it is still so at the shapes that come
        return default
    write_entry(_entry(key), _text(key, best))
    return best


def winner(seconds: np.ndarray) -> int:
    """The column of the fastest kernel, or 0 unless that is clearly faster than the first."""
    ratios = seconds / seconds[:, :1]
    is_clear = np.quantile(ratios, _QUANTILE, axis=0) < _MARGIN
    return int(np.argmin(np.where(is_clear, np.median(ratios, axis=0), 1)))


def _families(layer: WeightedLayer, with_onednn: bool) -> list[Choice]:
    sides = (1, 2, 4) if layer.kernel == (3, 3) else (0,)
    generated = [Choice(side=side, plain=plain) for side in sides for plain in (False, True)]
    return [*generated, Choice(onednn=True)] if with_onednn else generated


def _entrants(choices: Iterable[Choice], build: Callable[[Choice], Kernel]) -> list[tuple[Choice, Kernel]]:
    """Choices that come to the same kernel enter once."""
    entrants: dict[tuple[str, int], tuple[Choice, Kernel]] = {}
    for choice in choices:
        with contextlib.suppress(Declined):
            kernel = build(choice)
            entrants.setdefault((kernel.name, choice.cuts), (choice, kernel))
    if not entrants:
        raise Declined("no candidate takes the layer")
    return list(entrants.values())


def _input_shapes(node: Node, layer: WeightedLayer, output: Shape) -> dict[Value, Shape]:
    """An open axis of an epilogue's operand is taken to be as long as the output's."""
    shapes = {layer.data.stored: layer.usual_input()}
    for value in node.inputs:
        if value is not None and value.constant is None and value not in shapes:
            axes = zip(reversed(output if value.shape is None else value.shape), reversed(output), strict=False)
            shapes[value] = tuple(1 if size == 1 else full for size, full in axes)[::-1]
    return shapes


def _structure(node: Node) -> list[tuple]:
    """Without names or weights, so that equal layers of any model share a result."""

    def describe(value: Value | None) -> tuple:
        return () if value is None else (str(value.dtype), None if value.constant is None else value.constant.shape)

    return [
        (item.op.type, sorted(item.op.attributes.items()), *map(describe, item.inputs)) for item in operators_of(node)
    ]


def _entry(key: str) -> str:
    return f"tuning_{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _text(key: str, choice: Choice) -> bytes:
    return json.dumps({"version": _VERSION, "choice": choice._asdict(), "layer": key}).encode()


def _recall(key: str, candidates: Sequence[Choice]) -> Choice | None:
    """Only what `tune` could have written counts, so a damaged file is a miss."""
    content = read_entry(_entry(key))
    possible = (choice._replace(cuts=cuts) for choice in candidates for cuts in (0, *_CUTS))
    return next((choice for choice in possible if _text(key, choice) == content), None)
