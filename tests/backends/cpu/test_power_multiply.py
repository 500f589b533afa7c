import pytest

from tests.backends.cpu.cases import fuse


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("float", "p = Pow(x, #2)  y = Mul(p, #3)"),
        ("float", "p = Pow(x, #i3)  y = Mul(#1e-7, p)"),
        ("int64", "p = Pow(x, #i2)  y = Mul(p, #i3)"),
        ("int32", "three = Cast<to=6>(#3)  p = Pow(x, #2)  y = Mul(p, three)"),
    ],
)
def test_fuses_and_keeps_the_type(name, body):
    assert fuse(f"{name}[S,T] x", body).steps == ["power_multiply: Pow Mul"]


def test_refuses_a_power_with_a_second_reader():
    outcome = fuse("float[S,T] x", "p = Pow(x, #2)  y = Mul(p, #3)  z = Add(p, #1)", "y, z")
    assert outcome.steps == ["Pow", "Mul", "Add"]
    assert "power_multiply: p is also read by Z" in outcome.reasons
