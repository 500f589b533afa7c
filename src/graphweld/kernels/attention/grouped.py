"""ONNX Runtime's GroupQueryAttention."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.kernels.attention.heads import Rotation
from graphweld.kernels.attention.job import UNLIMITED
from graphweld.kernels.attention.stored import HALF, SINGLE, as_rows
from graphweld.kernels.attention.whole import WholeAttention, split_heads
from graphweld.kernels.kernel import Planner, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

_PAST, _COUNTS, _TOTAL, _COSINES, _SINES, _POSITIONS, _BIAS, _SINKS, _QUERY_GAIN, _KEY_GAIN = 3, *range(5, 12), 14, 15


class GroupQueryAttention(WholeAttention):
    name, operator_type = "group-query attention", "GroupQueryAttention"
    _failure = "seqlens_k does not fit the cache and total_sequence_length, or a position is beyond the rotary tables"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        self._scale = self._attributes.get("scale") or None
        rotation = Rotation(bool(self._attributes.get("rotary_interleaved")), self._dtype == HALF)
        self._compile("float" if self._inputs.get(_BIAS) else "", rotation)
        # Layers often have a gain or sinks of their own, and float32 copies of those are small.
        self._vectors = {
            position: value.constant.astype(np.float32)
            for position in (_SINKS, _QUERY_GAIN, _KEY_GAIN)
            if (value := self._inputs.get(position)) and value.constant is not None
        }
        if self._attributes.get("smooth_softmax") == 1 and not self._inputs.get(_SINKS):
            self._vectors[_SINKS] = np.zeros(self._attributes["num_heads"], np.float32)

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        query, *new = self._projections(planner)
        sequences, heads, tokens, depth = query.shape
        (total,), past = planner.sizes(required(self._inputs[_TOTAL])), self._given(planner, _PAST)
        added, is_prompt = new[0].shape[2], total == tokens
        if total < tokens or any(part.shape != (sequences, *new[0].shape[1:3], depth) for part in new):
            raise ValueError("the keys, the values or total_sequence_length do not fit the queries")
        # A layer that shares another's cache adds no keys.
        past_slots = past.shape[2] if past and len(past.shape) == 4 else 0
        if added != tokens and (added or past_slots < total):
            raise ValueError("there are not as many new keys as queries")
        keys, values = self._caches(planner, _PAST, new, max(past_slots, total))
        counts = planner.dense(required(self._inputs[_COUNTS]))
        if counts.size != sequences or counts.dtype != np.int32:
            raise ValueError("seqlens_k does not have an int32 for each sequence")
        window, output = (
            self._attributes.get("local_window_size", -1),
            planner.allocate((sequences, tokens, heads * depth), SINGLE),
        )
        self._attend(
            planner,
            query,
            keys,
            values,
            split_heads(output, heads),
            counts=counts,
            count_excess=1,
            least_length=1 if is_prompt else tokens,
            most_length=total,
            first_place=0 if is_prompt else -1,
            behind=window - 1 if window > 0 else UNLIMITED,
            ahead=0 if self._attributes.get("causal", 1) else UNLIMITED,
            bias=self._bias(planner, query, total),
            sinks=self._vector(planner, _SINKS, heads),
            **self._transforms(planner, query, is_prompt),
        )
        return self._results(planner, output, keys.present, values.present)

    def _projections(self, planner: Planner) -> list[Tensor]:
        heads, key_heads = self._attributes["num_heads"], self._attributes["kv_num_heads"]
        if self._inputs.get(1):
            counts = heads, key_heads, key_heads
            return [split_heads(self._floats(planner, position), count) for position, count in enumerate(counts)]
        packed = split_heads(self._floats(planner, 0), heads + 2 * key_heads)
        return [packed.narrowed(1, *span) for span in ((0, heads), (heads, key_heads), (heads + key_heads, key_heads))]

    def _bias(self, planner: Planner, query: Tensor, total: int) -> Tensor | None:
        if not self._inputs.get(_BIAS):
            return None
        bias = self._floats(planner, _BIAS)
        if len(bias.shape) != 4 or bias.shape[3] < total:
            raise ValueError("the attention bias does not cover the keys")
        return bias.broadcast((*query.shape[:3], bias.shape[3]))

    def _vector(self, planner: Planner, position: int, size: int) -> Tensor | None:
        if position in self._vectors:
            vector = Tensor.of_constant(self._vectors[position])
        elif self._inputs.get(position):
            vector = self._floats(planner, position)
        else:
            return None
        if vector.shape != (size,):
            raise ValueError(f"input {position} does not have {size} numbers")
        return vector

    def _transforms(self, planner: Planner, query: Tensor, is_prompt: bool) -> dict[str, Any]:
        sequences, _, tokens, depth = query.shape
        fields: dict[str, Any] = {}
        angles: dict[str, Any] = {}
        if self._attributes.get("do_rotary"):
            cosines, sines = (planner.dense(required(self._inputs.get(position))) for position in (_COSINES, _SINES))
            rows, pairs = cosines.shape
            if sines.shape != cosines.shape or not 0 < 2 * pairs <= depth or not rows:
                raise ValueError("the rotary tables do not fit the heads")
            cosines, sines = (as_rows(planner, table, self._dtype) for table in (cosines, sines))
            angles = {"cosines": cosines, "sines": sines, "pairs": pairs, "angle_pitch": pairs * cosines.dtype.itemsize}
            fields["angle_rows"] = rows
            if given := self._inputs.get(_POSITIONS):
                positions = planner.dense(given, None if is_prompt else (sequences, tokens))
                if not positions.size:
                    raise ValueError("there are no positions")
                fields |= {"positions": positions, "has_one_position": is_prompt}
        for name, position in (("query", _QUERY_GAIN), ("key", _KEY_GAIN)):
            epsilon = self._attributes.get(f"{name[0]}_norm_epsilon", self._attributes.get("qk_norm_epsilon", 1e-6))
            fields[f"{name}_transform"] = {"gain": self._vector(planner, position, depth), "epsilon": epsilon, **angles}
        return fields
