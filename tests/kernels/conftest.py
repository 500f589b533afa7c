import math

import numpy as np
import pytest

from graphweld.kernels.memory import CACHE_LINE, round_up
from graphweld.kernels.store import Store
from graphweld.runtime.regions.guards import guarded_copy


def guarded_zeros(store, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = guarded_copy(np.zeros(round_up(size, CACHE_LINE), np.uint8), at_end=True, writable=True)
    return block[:size].view(dtype).reshape(shape)


@pytest.fixture(autouse=True)
def guards(monkeypatch):
    """A kernel that strays from its buffers crashes the test, and so does one that packs beyond its weights."""
    monkeypatch.setenv("GRAPHWELD_GUARD", "1")
    monkeypatch.setattr(Store, "zeros", guarded_zeros)
    monkeypatch.setattr(Store, "give_back", lambda store, array: None)
