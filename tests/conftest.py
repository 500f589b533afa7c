import pytest


@pytest.fixture(params=["", "avx2", "sse"], ids=["host", "avx2", "sse"])
def isa(request, monkeypatch):
    """Runs a test at each vector width. A limit that the CPU cannot reach changes nothing."""
    monkeypatch.setenv("GRAPHWELD_ISA", request.param)
    monkeypatch.setenv("GRAPHWELD_ONEDNN", "0")
