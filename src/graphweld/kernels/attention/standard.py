"""The standard Attention operator."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphweld.kernels.attention.heads import Rotation
from graphweld.kernels.attention.stored import HALF, SINGLE, as_rows
from graphweld.kernels.attention.whole import Cached, WholeAttention, split_heads
from graphweld.kernels.kernel import Declined, Planner, required
from graphweld.kernels.nodes import Node, Value
from graphweld.kernels.store import Store
from graphweld.kernels.tensors import Tensor

_MASK, _PAST, _COUNTS, _SCORES = 3, 4, 6, 3


class StandardAttention(WholeAttention):
    name, operator_type = "decoder attention", "Attention"
    _failure = "nonpad_kv_seqlen is negative, or more than there are keys"

    def __init__(self, node: Node, store: Store) -> None:
        super().__init__(node, store)
        mask = self._inputs.get(_MASK)
        if self._outputs.get(_SCORES) in {*node.outputs} - {None}:
            raise Declined("its scores are read")
        if mask and mask.dtype not in (np.bool_, SINGLE, HALF):
            raise Declined(f"its mask is {mask.dtype}")
        if self._inputs.get(_PAST) and self._inputs.get(_COUNTS):
            raise Declined("it has both a past and nonpad_kv_seqlen")
        self._scale = self._attributes.get("scale")
        self._compile("" if mask is None else "bool" if mask.dtype == np.bool_ else "float", Rotation())

    def plan(self, planner: Planner) -> Mapping[Value, Tensor]:
        query = self._floats(planner, 0)
        is_merged = len(query.shape) == 3
        query = self._in_heads(query, "q_num_heads")
        keys, values = self._keys_and_values(planner)
        sequences, heads, tokens, _ = query.shape
        width = values.present.shape[3]
        merged = planner.allocate((sequences, tokens, heads * width), SINGLE)
        output = split_heads(merged, heads)
        self._attend(planner, query, keys, values, output, **self._visibility(planner, query, keys))
        return self._results(planner, merged if is_merged else output, keys.present, values.present)

    def _in_heads(self, tensor: Tensor, attribute: str) -> Tensor:
        return tensor if len(tensor.shape) == 4 else split_heads(tensor, self._attributes.get(attribute, 0))

    def _keys_and_values(self, planner: Planner) -> list[Cached]:
        past = self._given(planner, _PAST)
        if past is None:
            given = [planner.tensor(required(self._inputs[position])) for position in (1, 2)]
            dtype = given[0].dtype if given[0].dtype == given[1].dtype else SINGLE
            stored = [self._in_heads(as_rows(planner, tensor, dtype), "kv_num_heads") for tensor in given]
            return [Cached(tensor, None, tensor) for tensor in stored]
        new = [self._in_heads(self._floats(planner, position), "kv_num_heads") for position in (1, 2)]
        if len(past.shape) != 4 or new[0].shape[:3] != new[1].shape[:3]:
            raise ValueError("the keys and values do not fit")
        return self._caches(planner, _PAST, new, past.shape[2] + new[0].shape[2])

    def _visibility(self, planner: Planner, query: Tensor, keys: Cached) -> dict[str, Any]:
        fields: dict[str, Any] = {"first_place": keys.past.shape[2] if keys.past and keys.new else 0}
        if counts := self._inputs.get(_COUNTS):
            fields |= {"counts": planner.dense(counts, query.shape[:1]), "has_wide_counts": 1, "first_place": -1}
            if counts.dtype != np.int64:
                raise ValueError("nonpad_kv_seqlen is not int64")
        ahead = 0 if self._attributes.get("is_causal") else self._attributes.get("right_window_size", -1)
        reaches = {"ahead": ahead, "behind": self._attributes.get("left_window_size", -1)}
        fields |= {name: min(reach, 1 << 31) for name, reach in reaches.items() if reach >= 0}
        if mask := self._given(planner, _MASK):
            if not mask.shape or not mask.size or mask.shape[-1] > keys.present.shape[2]:
                raise ValueError("the mask does not fit the keys")
            mask = as_rows(planner, mask, mask.dtype if mask.dtype == np.bool_ else SINGLE)
            fields |= {"bias": mask.broadcast((*query.shape[:3], mask.shape[-1])), "bias_width": mask.shape[-1]}
        return fields
