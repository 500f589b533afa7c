"""Forms of ATen operators that the exporter gets wrong, in terms of those that it gets right."""

from typing import Any

import torch

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def _repeat_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **named: Any) -> Any:
    """The exporter overlooks that queries may share their keys."""
    heads = query.shape[1]
    if key.shape[1] == value.shape[1] == heads:
        return NotImplemented
    key, value = (
        part.unsqueeze(2).expand(-1, -1, heads // part.shape[1], -1, -1).flatten(1, 2) for part in (key, value)
    )
    return _ATTENTION(query, key, value, *rest, **named)


REWRITES = {_ATTENTION: _repeat_heads}
