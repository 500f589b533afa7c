import pytest

from graphweld.formats.onnx import reader, storage, wire


@pytest.fixture
def mapped(monkeypatch):
    """Treat small files as large ones are treated."""
    monkeypatch.setattr(storage, "SMALLEST_MAPPED_FILE", 1)
    monkeypatch.setattr(reader, "SMALLEST_MAPPED_FILE", 1)
    monkeypatch.setattr(wire, "_WORTH_MAPPING", 64)
