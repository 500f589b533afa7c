import pytest

from graphweld.kernels.onednn.library import load_library


@pytest.fixture
def onednn():
    library = load_library()
    if library is None:
        pytest.skip("oneDNN is not available")
    return library


@pytest.fixture
def preferred(onednn, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_PREFER", "onednn")
