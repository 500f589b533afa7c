import pytest


@pytest.fixture(autouse=True)
def guards(monkeypatch):
    """A kernel that reads or writes outside its buffers crashes the test. See `runtime/regions/guards.py`."""
    monkeypatch.setenv("GRAPHWELD_GUARD", "1")
