"""Tensors and arrays that share their memory."""

import ml_dtypes
import numpy as np
import torch


def as_array(value: torch.Tensor | int) -> np.ndarray:
    """Unlike `Tensor.numpy`, this leaves the tensor free to be resized."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    value = value.detach().resolve_neg()
    if value.dtype == torch.bfloat16:
        return np.from_dlpack(value.view(torch.int16)).view(ml_dtypes.bfloat16)
    return np.from_dlpack(value)


def as_tensor(array: np.ndarray, order: tuple[int, ...] | None = None) -> torch.Tensor:
    """`order` lists the axes as they are to lie in memory, outermost first."""
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return (
        tensor
        if order is None
        else torch.empty_permuted(array.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)
    )
