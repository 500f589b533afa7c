import os
import warnings

import pytest

from graphweld.kernels.onednn.library import find_library


def pytest_configure(config):
    # Kernels are kept in the checkout, not in the user's cache. Programs are not, as tests patch the compiler.
    os.environ["GRAPHWELD_CACHE"] = str(config.rootpath / ".graphweld_cache")
    os.environ["GRAPHWELD_CACHE_PROGRAMS"] = "0"
    # Where oneDNN is missing, the one warning about it would land in whichever test came first.
    with warnings.catch_warnings(action="ignore"):
        if find_library() is None:
            os.environ["GRAPHWELD_ONEDNN"] = "0"


@pytest.fixture(params=["", "avx2", "sse"], ids=["host", "avx2", "sse"])
def isa(request, monkeypatch):
    """Runs a test at each vector width. A limit that the CPU cannot reach changes nothing."""
    monkeypatch.setenv("GRAPHWELD_ISA", request.param)
    monkeypatch.setenv("GRAPHWELD_ONEDNN", "0")
