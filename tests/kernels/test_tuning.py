import numpy as np
import pytest

import graphweld as gw
from graphweld.kernels import selection, tuning
from graphweld.kernels.choice import Choice
from graphweld.runtime.regions.race import LayerRace
from tests.kernels.support import assert_close, build, kernels_of
from tests.operators.oracle import normal
from tests.peer import run_peer

FEEDS = {"x": normal(1, 32, 12, 12), "z": normal(1, 32, 12, 12, seed=1)}
MODEL = build("c = Conv<pads=[1,1,1,1]>(x, w)  s = Add(c, z)  y = Relu(s)", FEEDS, {"w": normal(32, 32, 3, 3)})
SHAPES = {name: array.shape for name, array in FEEDS.items()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("graphweld.runtime.regions.race._SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def races(monkeypatch):
    """Replaces the clock by one that favours F(2x2), and lists the shapes of each race."""
    held = []

    def seconds(self, node, kernels, shapes, order):
        held.append(list(shapes.values()))
        return np.array([[1 if "F(2x2)" in kernel.name else 2 for kernel in kernels]] * 5)

    monkeypatch.setattr(LayerRace, "seconds", seconds)
    return held


def tuned(source=MODEL, **settings):
    session = gw.compile(source, **{"threads": 2, "tune": True, "shapes": SHAPES, **settings})
    assert_close(session.run(FEEDS)["y"], run_peer(MODEL, FEEDS)[0])
    return session


def test_measuring_gives_right_answers_and_a_record(folder):
    tuned(threads=1)
    assert len(list(folder.glob("*.json"))) == 1


def test_a_dense_layer_of_open_shape_is_measured_at_a_usual_one(folder):
    feeds = {"x": normal(2, 3, 64)}
    model = build("y = MatMul(x, w)", feeds, {"w": normal(64, 128)})
    assert_close(gw.compile(model, threads=2, tune=True).run(feeds)["y"], run_peer(model, feeds)[0])
    assert "(1, 128, 64)" in next(folder.glob("*.json")).read_text()


def test_the_fastest_is_taken_and_remembered(races):
    assert "F(2x2)" not in kernels_of(tuned(tune=False))[0]
    assert not races
    assert "F(2x2)" in kernels_of(tuned())[0]
    assert races[0] == list(SHAPES.values())
    races.clear()
    assert "F(2x2)" in kernels_of(tuned())[0]
    assert not races


def test_other_settings_are_measured_again(races, folder):
    tuned()
    tuned(threads=1)
    assert "winograd" not in kernels_of(tuned(disable=["winograd"]))[0]
    assert len(list(folder.glob("*.json"))) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: text.replace(b'"version": 1', b'"version": 2'),
        lambda text: text.replace(b'"side": 2', b'"side": 9'),
        lambda text: b"\xff" * 50,
    ],
)
def test_a_damaged_record_is_a_miss(races, folder, damage):
    tuned()
    (record,) = folder.glob("*.json")
    record.write_bytes(damage(intact := record.read_bytes()))
    races.clear()
    tuned()
    assert races
    assert record.read_bytes() == intact


def test_a_cache_that_cannot_be_written_is_no_error(races, folder):
    folder.write_text("a file is in the way")
    assert "F(2x2)" in kernels_of(tuned())[0]


def test_a_compiled_file_keeps_the_choice(races, folder, tmp_path):
    tuned().save(tmp_path / "m.gweld")
    next(folder.glob("*.json")).unlink()
    races.clear()
    assert "F(2x2)" in kernels_of(tuned(tmp_path / "m.gweld", tune=False, shapes=None))[0]
    assert not races


@pytest.mark.parametrize("side", [1, 2, 4])
@pytest.mark.parametrize("cuts", [-1, 1, 2])
def test_every_choice_is_right(monkeypatch, side, cuts):
    monkeypatch.setattr(selection, "tune", lambda *arguments: Choice(side=side, cuts=cuts))
    assert kernels_of(tuned())[0].startswith("convolution" if side == 1 else f"winograd F({side}x{side})")


def test_only_a_steady_lead_displaces_the_default():
    default, slightly, erratic, steady = [1.0] * 5, [0.99] * 5, [0.5, 0.5, 0.5, 1.5, 1.5], [0.9] * 5
    assert tuning.winner(np.array([default, slightly, erratic]).T) == 0
    assert tuning.winner(np.array([default, slightly, erratic, steady]).T) == 3
