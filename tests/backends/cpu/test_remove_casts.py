import numpy as np
import onnx_ir as ir
import pytest

from graphweld.backends.cpu.remove_casts import holds_every_value
from tests.backends.cpu.cases import fuse

NUMBERS = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
]


def test_removes_repeated_casts_to_one_type():
    assert fuse(
        "float[9] x", "a = Cast<to=6>(x)  e = Unsqueeze(a, #[0])  b = Cast<to=6>(e)  y = Cast<to=6>(b)"
    ).steps == ["Cast"]


def test_the_first_cast_may_have_another_reader():
    body = "a = Cast<to=6>(x)  e = Unsqueeze(a, #[0])  b = Cast<to=6>(e)  c = Cast<to=6>(b)  y = Neg(c)"
    assert fuse("float[9] x", body, "a, y").steps == ["Cast", "Neg"]


@pytest.mark.parametrize(("name", "own", "wide"), [("float", 1, 11), ("int32", 6, 7), ("int8", 3, 1)])
def test_removes_a_round_trip_through_a_wider_type(name, own, wide):
    body = f"a = Cast<to={wide}>(x)  e = Unsqueeze(a, #[0])  b = Cast<to={own}>(e)  y = Abs(b)"
    assert fuse(f"{name}[9] x", body).steps == ["Abs"]


@pytest.mark.parametrize(("name", "own", "narrow"), [("float", 1, 6), ("int64", 7, 11), ("int32", 6, 9)])
def test_keeps_a_lossy_round_trip(name, own, narrow):
    outcome = fuse(f"{name}[9] x", f"a = Cast<to={narrow}>(x)  y = Cast<to={own}>(a)")
    assert outcome.steps == ["Cast", "Cast"]
    assert "remove_casts: A can lose values of x" in outcome.reasons


@pytest.mark.parametrize("narrow", NUMBERS)
def test_a_type_holds_another_exactly_when_its_extremes_survive(narrow):
    kind = np.dtype(narrow).kind
    limits = None if kind == "b" else np.finfo(narrow) if kind == "f" else np.iinfo(narrow)
    extremes = np.array([0, 1] if limits is None else [limits.min, limits.max, getattr(limits, "eps", 1)], narrow)
    for wide in NUMBERS:
        with np.errstate(all="ignore"):
            survives = extremes.astype(wide).tolist() == extremes.tolist()
        types = (ir.DataType.from_numpy(np.dtype(name)) for name in (wide, narrow))
        assert holds_every_value(*types) == survives, wide
