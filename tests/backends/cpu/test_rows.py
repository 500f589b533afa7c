from tests.backends.cpu.cases import fuse

SOFTMAX = "m = ReduceMax(x, #[-1])  d = Sub(x, m)  e = Exp(d)  s = ReduceSum(e, #[-1])  y = Div(e, s)"


def test_takes_softmax_with_its_neighbours():
    outcome = fuse("float[S,T] x, float[T] mask", "a = Mul(x, #2)  b = Add(a, mask)  p = Softmax(b)  y = Log(p)")
    assert outcome.steps == ["rows: Mul Add Softmax Log"]


def test_takes_softmax_that_is_spelled_out():
    assert fuse("float[S,T] x", SOFTMAX).steps == ["rows: ReduceMax Sub Exp ReduceSum Div"]


def test_a_statistic_that_is_wanted_stays_outside():
    assert "ReduceSum" in fuse("float[S,T] x", SOFTMAX, "s, y").steps


def test_refuses_another_axis():
    assert fuse("float[S,T] x", "m = ReduceMax(x, #[0])  y = Sub(x, m)").steps == ["ReduceMax", "Sub"]
