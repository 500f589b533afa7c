import pytest


@pytest.fixture(autouse=True)
def importable_scripts(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
