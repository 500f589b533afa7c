import warnings

import pytest

import graphweld as gw
from graphweld.kernels.onednn import library
from tests.kernels.support import assert_close, build
from tests.operators.oracle import normal
from tests.peer import run_peer

FEEDS = {"x": normal(1, 16, 6, 6)}
MODEL = build("c = Conv(x, w)  r = Relu(c)  y = Conv(r, w)", FEEDS, {"w": normal(16, 16, 3, 3)})


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(library, "_warned", set())
    monkeypatch.setenv("GRAPHWELD_PREFER", "onednn")


def tiers_and_warnings(**settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            session = gw.compile(MODEL, threads=1, **settings)
            assert_close(session.run(FEEDS)["y"], run_peer(MODEL, FEEDS)[0])
    messages = [str(item.message) for item in caught if item.category is gw.GraphweldWarning]
    return {step.tier for step in session.placement()}, messages


def assert_one_warning(naming):
    tiers, (message,) = tiers_and_warnings()
    assert tiers == {"generated"}
    assert "oneDNN" in message and naming in message


def test_without_the_package(monkeypatch):
    monkeypatch.delenv("GRAPHWELD_ONEDNN", raising=False)
    monkeypatch.setattr(library, "_installed", lambda: None)
    assert_one_warning("onednn-cpu-gomp")


def test_without_libgomp(onednn, monkeypatch):
    monkeypatch.setattr(library, "load_openmp", lambda: None)
    assert_one_warning("libgomp1")


def test_a_path_that_is_no_file(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHWELD_ONEDNN", str(tmp_path / "absent.so"))
    assert_one_warning("absent.so")


def test_a_file_that_is_no_library(onednn, monkeypatch, tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    monkeypatch.setenv("GRAPHWELD_ONEDNN", str(tmp_path / "text.so"))
    assert_one_warning("text.so")


def test_a_path_is_used(onednn, monkeypatch, tmp_path):
    (tmp_path / "other.so").symlink_to(library.find_library())
    monkeypatch.setattr(library, "_installed", lambda: None)
    monkeypatch.setenv("GRAPHWELD_ONEDNN", str(tmp_path / "other.so"))
    assert tiers_and_warnings() == ({"onednn"}, [])


def test_switching_it_off_is_silent(monkeypatch):
    monkeypatch.setattr(library, "_installed", lambda: None)
    monkeypatch.delenv("GRAPHWELD_ONEDNN", raising=False)
    assert tiers_and_warnings(disable=["onednn"]) == ({"generated"}, [])
    monkeypatch.setenv("GRAPHWELD_ONEDNN", "0")
    assert tiers_and_warnings() == ({"generated"}, [])


def test_it_is_not_loaded_for_layers_that_it_does_not_get(onednn, monkeypatch):
    monkeypatch.delenv("GRAPHWELD_PREFER")
    monkeypatch.setattr(library, "_load", lambda path: pytest.fail("loaded"))
    assert tiers_and_warnings() == ({"generated"}, [])
