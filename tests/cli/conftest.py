import onnx
import pytest

from graphweld.cli import main
from graphweld.partitioner import registry
from tests.small_models import dense


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder that holds m.onnx. Backends that a test registers are forgotten after it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    onnx.save(dense(), "m.onnx")
    return tmp_path


@pytest.fixture
def graphweld(capsys):
    """Runs a command line and checks its exit status. Returns what it printed, with the errors if it failed."""

    def run(line, status=0):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        assert "bug in graphweld" not in printed.err
        return printed.out + printed.err if status else printed.out

    return run
