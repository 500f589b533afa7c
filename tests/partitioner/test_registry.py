import sys

import pytest

import graphweld as gw
from graphweld.partitioner import apply_backend, list_backends, registry
from tests.partitioner.support import Named, groups_of, rule, vectors


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.delenv("GRAPHWELD_DISABLE", raising=False)


@pytest.fixture
def model():
    return vectors("a = Sin(x) b = Cos(a) y = Neg(b)")


def two_properties():
    return [gw.ByOpName(["Sin"], name="sines"), gw.ByOpName(["Cos"], name="cosines")]


def test_registering_appends_and_order_decides(model):
    wide, narrow = gw.ByOpName(["Sin", "Cos"]), gw.ByOpName(["Cos", "Neg"])
    gw.register("one", wide)
    gw.register("one", narrow, wide)
    gw.register("other", narrow, wide)
    assert groups_of(gw.partition(model, "one")) == ["a b", "y"]
    assert groups_of(gw.partition(model, "other")) == ["a", "b y"]


def test_backends_combine(model):
    gw.register("mine", gw.ByOpName(["Sin"]))
    decisions = apply_backend(model, ["mine", [gw.ByOpName(["Neg"], name="last")], "static_shape"])
    assert [decision.property for decision in decisions] == ["ByOpName", "last", "static_shape"]


@pytest.mark.parametrize("alias", ["ONEDNN", "oneDNN", "MKLDNN", "mkldnn"])
def test_mxnets_names_mean_the_cpu_backend(alias):
    assert list(map(registry.name_of, registry.resolve(alias))) == list(map(registry.name_of, registry.resolve("cpu")))


def test_an_unknown_backend_lists_the_known_ones(model):
    with pytest.raises(gw.GraphweldError, match=r"no backend 'gpu'.*cpu.*onnxruntime.*static_shape"):
        gw.partition(model, "gpu")


@pytest.mark.parametrize(
    ("stage", "message"), [(gw.Property, r"write Property\(\)"), (Named("a"), "is a selector"), (3, "not 3")]
)
def test_only_properties_and_passes_can_be_registered(stage, message):
    with pytest.raises(gw.GraphweldError, match=message):
        gw.register("mine", gw.ByOpName(["Sin"]), stage)
    assert "mine" not in [listing.name for listing in list_backends()]


def test_disabling_by_argument_and_by_environment(model, monkeypatch):
    assert groups_of(gw.partition(model, two_properties(), disable=["sines"])) == ["b"]
    monkeypatch.setenv("GRAPHWELD_DISABLE", "cosines, static_shape,winograd")
    assert groups_of(gw.partition(model, two_properties())) == ["a"]
    assert groups_of(gw.partition(model, two_properties(), disable=["sines"])) == []


def test_a_disabled_property_runs_no_hook(model):
    backend = rule(lambda: 1 / 0, pre_partition=lambda *_: 1 / 0)
    assert [decision.reason for decision in apply_backend(model, backend, disable=["Rule"])] == ["disabled"]


def test_disabling_an_unknown_name_lists_the_known_ones(model, monkeypatch):
    with pytest.raises(gw.GraphweldError, match=r"'sine'.*sines, cosines"):
        gw.partition(model, two_properties(), disable=["sine"])
    monkeypatch.setenv("GRAPHWELD_DISABLE", "sine")
    with pytest.raises(gw.GraphweldError, match=r"GRAPHWELD_DISABLE.*'sine'.*sines, cosines"):
        gw.partition(model, two_properties())


def test_a_package_adds_backends_through_entry_points(model, tmp_path, monkeypatch):
    (tmp_path / "acme_backend.py").write_text(
        "import graphweld as gw\n"
        "LISTED = [gw.ByOpName(['Sin'], name='sines')]\n"
        "def made(): return [gw.ByOpName(['Cos'])]\n"
        "def registering(): gw.register('registering', gw.ByOpName(['Neg']))\n"
    )
    info = tmp_path / "acme_backend-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-backend\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[graphweld.backends]\nlisted = acme_backend:LISTED\nmade = acme_backend:made\n"
        "registering = acme_backend:registering\nbroken = acme_backend:missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert groups_of(gw.partition(model, ["listed", "made", "registering"])) == ["a", "b", "y"]
        with pytest.raises(gw.GraphweldError, match="backend 'broken' could not be loaded from acme_backend:missing"):
            gw.partition(model, "broken")
        listings = {listing.name: listing for listing in list_backends()}
    finally:
        sys.modules.pop("acme_backend", None)
    assert [name for name, _ in listings["listed"].properties] == ["sines"]
    assert len(listings["registering"].properties) == 1
    assert "missing" in listings["broken"].error
