from graphweld.backends.cpu.gelu import Gelu
from tests.backends.cpu.cases import fuse


def test_takes_branches_that_join():
    body = "a = Tanh(x)  c = Greater(z, #0)  b = Neg(a)  w = Where(c, a, b)  y = Add(w, z)"
    (step,) = fuse("float[S,T] x, float[S,T] z", body).steps
    assert sorted(step.split()) == ["Add", "Greater", "Neg", "Tanh", "Where", "elementwise:"]


def test_stops_at_a_value_that_is_wanted():
    outcome = fuse("float[S,T] x", "a = Tanh(x)  b = Neg(a)  c = Exp(b)  y = Relu(c)", "b, y")
    assert outcome.steps == ["elementwise: Tanh Neg", "elementwise: Exp Relu"]


def test_finishes_a_small_value_before_it_is_broadcast():
    body = "a = Tanh(gate)  b = Exp(a)  c = Mul(b, x)  y = Relu(c)"
    assert fuse("float[S,T] x, float[T] gate", body).steps == ["elementwise: Tanh Exp", "elementwise: Mul Relu"]


def test_leaves_integers_and_shape_arithmetic_alone():
    body = "s = Shape(x)  f = Cast<to=1>(s)  h = Mul(f, #0.5)  z = Floor(h)  n = Neg(x)  y = Abs(n)"
    assert fuse("int64[S,T] x", body, "y, z").steps == ["Neg", "Abs"]


def test_cuts_a_very_long_chain_into_pieces():
    body = "  ".join(f"v{index + 1} = Sin(v{index})" for index in range(300))
    steps = fuse("float[S] v0", body, "v300", run=False).steps
    assert 1 < len(steps) < 10
    assert sum(step.count("Sin") for step in steps) == 300


def test_a_long_chain_without_an_idiom_is_not_searched_for_it_at_every_length(monkeypatch):
    attempts = []
    monkeypatch.setattr(Gelu, "recognizes", lambda self, nodes: attempts.append(nodes))
    body = "  ".join(f"v{index + 1} = Tanh(v{index})" for index in range(100))
    assert len(fuse("float[S] v0", body, "v100", run=False).steps) == 2
    assert len(attempts) <= 100
