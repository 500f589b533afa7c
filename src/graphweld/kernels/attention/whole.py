"""What the kernels of whole attention operators share: the choice of routines, and the division of the work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphweld.kernels.attention import decode, prompt
from graphweld.kernels.attention.cache import fill_cache, fill_slots
from graphweld.kernels.attention.few_rows import key_parts, pass_cycles, score_keys, weigh_values
from graphweld.kernels.attention.heads import Rotation, Transform, transform_head
from graphweld.kernels.attention.job import UNLIMITED, Features, Job
from graphweld.kernels.attention.stored import HALF, SINGLE, as_rows
from graphweld.kernels.kernel import Declined, Kernel, NotApplicable, Planner, Word, required, task_count
from graphweld.kernels.lengths import roughly
from graphweld.kernels.memory import CACHE_LINE, divide_up
from graphweld.kernels.movement.copy import copy_matrix
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

# With more rows for a head of keys, products in register tiles are faster.
_FEW_ROWS = 28
# A shorter part of a head's keys is not worth its merging.
_LEAST_PART = 32


@dataclass
class Cached:
    """Keys or values, as [sequences, heads, tokens, size]."""

    past: Tensor | None
    new: Tensor | None
    present: Tensor


class WholeOperator(Kernel):
    """The group is one operator, and perhaps casts from and to float32 around it, which are left out."""

    operator_type = ""
    takes_empty_inputs = True
    takes_half_caches = True

    def __init__(self, node: Node, store: Store) -> None:
        casts = [item for item in node.body or () if item.op.type == "Cast"]
        operators = [item for item in node.body or () if item.op.type != "Cast"]
        if len(operators) != 1:
            raise Declined("the group is not one operator")
        (operator,) = operators
        if operator.op.type != self.operator_type:
            raise NotApplicable(f"the operator is {operator.op.type}")
        sources = {cast.outputs[0]: cast.inputs[0] for cast in casts}
        results = {cast.inputs[0]: cast.outputs[0] for cast in casts}
        self._inputs = dict(enumerate(sources.get(value, value) for value in operator.inputs))
        self._outputs = dict(enumerate(results.get(value, value) for value in operator.outputs))
        self._operator, self._attributes, self._store = operator, operator.op.attributes, store
        dtype = required(operator.inputs[0]).dtype
        if dtype is None or dtype not in (SINGLE, HALF):
            raise Declined(f"its operands are {dtype or 'of unknown type'}")
        self._dtype, self._flushes = dtype, node in store.flushing
        if not {*node.outputs} <= {*self._outputs.values(), None}:
            raise Declined("a value inside the group is read outside it")

    def _given(self, planner: Planner, position: int) -> Tensor | None:
        value = self._inputs.get(position)
        return None if value is None else planner.tensor(value)

    def _floats(self, planner: Planner, position: int) -> Tensor:
        return as_rows(planner, planner.tensor(required(self._inputs.get(position))))

    def _results(self, planner: Planner, *tensors: Tensor) -> Mapping[Value, Tensor]:
        """The first is float32, and is given the type of its value."""
        first = as_rows(planner, tensors[0], np.dtype(required(self._outputs[0]).dtype))
        pairs = zip(self._outputs.values(), (first, *tensors[1:]), strict=False)
        return {value: tensor for value, tensor in pairs if value is not None}


def split_heads(tensor: Tensor, heads: int) -> Tensor:
    """From [sequences, tokens, heads * size], with dense rows."""
    if len(tensor.shape) != 3 or heads < 1 or tensor.shape[2] % heads:
        raise ValueError(f"an operand of shape {tensor.shape} does not have {heads} heads")
    (sequences, tokens, width), itemsize = tensor.shape, tensor.dtype.itemsize
    size = width // heads
    return tensor.view(
        (sequences, heads, tokens, size), (tensor.strides[0], size * itemsize, tensor.strides[1], itemsize)
    )


def plain_transform(size: int, factor: float = 1.0, **others: Any) -> Transform:
    nothing: dict[str, Any] = {
        "gain": None,
        "epsilon": 0.0,
        "pairs": 0,
        "cosines": None,
        "sines": None,
        "angle_pitch": 0,
    }
    return Transform(size=size, factor=factor, **nothing | others)


class WholeAttention(WholeOperator):
    _failure = ""
    _scale: float | None = None

    def _compile(self, bias: str, rotation: Rotation) -> None:
        self._softcap, self._rotation = max(self._attributes.get("softcap", 0.0), 0.0), rotation
        self._features = Features(self._dtype == HALF, bias, self._softcap > 0, self._flushes)
        self._routines(self._features)
        for routine in (decode.attend_to_part, prompt.attend_to_chunks):
            self._store.routine(routine, self._features)
        for plain in (decode.merge_parts, fill_cache):
            self._store.routine(plain)

    def _routines(self, features: Features) -> dict[str, Any]:
        routine, half = self._store.routine, features.half_cache
        return {
            "transform": routine(transform_head, self._rotation),
            "fill": routine(fill_slots, half),
            "score": routine(score_keys, half),
            "weigh": routine(weigh_values, half),
            "copy": routine(copy_matrix, 4),
        }

    def _caches(self, planner: Planner, position: int, new: list[Tensor], slots: int) -> list[Cached]:
        """The keys and the values, whose past is the input at `position` and the next."""
        values = [self._inputs.get(position + index) for index in range(2)]
        pasts = [self._given(planner, position + index) for index in range(2)]
        shapes = [(*added.shape[:2], slots, added.shape[3]) for added in new]
        for past, shape in zip(pasts, shapes, strict=True):
            if (past and past.shape[2:3]) != (pasts[0] and pasts[0].shape[2:3]) or (past and len(past.shape) != 4):
                raise ValueError("the past keys and values do not fit each other")
            if past and past.shape[2] and (*past.shape[:2], slots, past.shape[3]) != shape:
                raise ValueError("the past does not fit the new keys and values")
        presents = [
            planner.extend(value, shape) if value else None for value, shape in zip(values, shapes, strict=True)
        ]
        if None in presents or len({present.dtype for present in presents if present}) > 1:
            dtype = self._dtype
            pasts = [past and as_rows(planner, past, dtype) for past in pasts]
            presents = [planner.allocate(shape, dtype) for shape in shapes]
        return [Cached(*parts) for parts in zip(pasts, new, presents, strict=True)]  # type: ignore[arg-type]

    def _attend(
        self, planner: Planner, query: Tensor, keys: Cached, values: Cached, output: Tensor, **given: Any
    ) -> None:
        """`given` are the fields of the job that differ from plain attention to all keys."""
        sequences, heads, tokens, depth = query.shape
        _, key_heads, slots, width = values.present.shape
        fits = keys.present.shape == (sequences, key_heads, slots, depth) and values.present.shape[0] == sequences
        if not fits or not query.size or not values.present.size or heads % key_heads or slots >= 1 << 31:
            raise ValueError("the queries, keys and values do not fit")
        features = self._features._replace(half_cache=keys.present.dtype == HALF)
        scale = 1 / math.sqrt(depth) if self._scale is None else self._scale
        fields: dict[str, Any] = {
            "query": query,
            "new_keys": keys.new,
            "new_values": values.new,
            "past_keys": keys.past if keys.past and keys.past.size else None,
            "past_values": values.past if values.past and values.past.size else None,
            "keys": keys.present,
            "values": values.present,
            "bias": given.pop("bias", None),
            "output": output,
        }
        fields = {name: words_of(tensor) for name, tensor in fields.items()} | self._routines(features)
        fields |= {
            "sequences": sequences,
            "key_heads": key_heads,
            "group": heads // key_heads,
            "tokens": tokens,
            "depth": depth,
            "width": width,
            "past_slots": keys.past.shape[2] if keys.past else 0,
            "added": keys.new.shape[2] if keys.new else 0,
            "slots": slots,
            "most_length": slots,
            "skips_masked": "skip_masked" not in self._store.disabled,
            "query_transform": plain_transform(depth, scale, **given.pop("query_transform", {})).words(),
            "key_transform": plain_transform(depth, **given.pop("key_transform", {})).words(),
            "softcap": self._softcap,
            "chunk_rows": 0,
            **dict.fromkeys(("behind", "ahead", "bias_width"), UNLIMITED),
            **dict.fromkeys(("counts", "positions", "sinks", "partials")),
            **dict.fromkeys(("has_wide_counts", "count_excess", "least_length", "has_one_position", "angle_rows"), 0),
            **given,
        }
        written = [cached.present for cached in (keys, values) if cached.new is not None]
        if tokens * fields["group"] <= _FEW_ROWS:
            self._decode(planner, features, fields, written, output)
        else:
            self._prompt(planner, features, fields, written, output)

    def _decode(
        self, planner: Planner, features: Features, fields: dict[str, Any], written: list[Tensor], output: Tensor
    ) -> None:
        pairs, rows = fields["sequences"] * fields["key_heads"], fields["tokens"] * fields["group"]
        keys, size = roughly(fields["slots"]), fields["depth"] + fields["width"]
        keys = min(keys, fields["behind"] + 1)
        cycles = pairs * (500 + pass_cycles(self._store.machine.lanes, rows, keys * size))
        parts = key_parts(planner.threads, int(pairs), keys // _LEAST_PART)
        partials = planner.allocate((pairs * parts * rows, decode.partial_size(fields["width"])), SINGLE)
        fields["partials"] = partials
        job = Job(**fields, parts=parts)
        planner.call(
            job.call(
                self._store.routine(decode.attend_to_part, features),
                cycles=cycles,
                tasks=pairs * parts,
                scratch=decode.scratch_size(rows, fields["depth"]),
                failure=self._failure,
                writes=[*written, partials, *([output] if parts == 1 else [])],
            )
        )
        if parts > 1:
            merge = self._store.routine(decode.merge_parts)
            planner.call(job.call(merge, cycles=60 * pairs * parts * rows, writes=[output]))

    def _prompt(
        self, planner: Planner, features: Features, fields: dict[str, Any], written: list[Tensor], output: Tensor
    ) -> None:
        pairs, rows = fields["sequences"] * fields["key_heads"], fields["tokens"] * fields["group"]
        slots, size = fields["slots"], fields["depth"] + fields["width"]
        if written:
            cycles = pairs * slots * size
            tasks = task_count(planner.threads, cycles, planner.threads)
            planner.call(
                Job(**fields, parts=tasks).call(
                    self._store.routine(fill_cache),
                    cycles=cycles,
                    tasks=tasks,
                    scratch=CACHE_LINE + 4 * fields["depth"],
                    failure=self._failure,
                    writes=written,
                )
            )
        cycles = pairs * rows * (200 + slots * size / (2 * self._store.machine.lanes))
        is_long = roughly(pairs * rows) >= 4 * planner.threads * prompt.CHUNK_ROWS
        fields["chunk_rows"] = prompt.CHUNK_ROWS if is_long else prompt.panel_rows(self._store.machine)
        tasks = task_count(planner.threads, cycles, roughly(pairs * divide_up(rows, fields["chunk_rows"])))
        planner.call(
            Job(**fields, parts=tasks).call(
                self._store.routine(prompt.attend_to_chunks, features),
                cycles=cycles,
                tasks=tasks,
                scratch=4 * prompt.layout_of(fields["depth"], fields["width"]).size,
                failure=self._failure,
                writes=[output],
            )
        )


def words_of(heads: Tensor | None) -> list[Word]:
    return [0] * 4 if heads is None else [heads, *heads.strides[:3]]
