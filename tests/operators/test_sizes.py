import pytest

from graphweld.operators.sizes import broadcast, exact_quotient, floor_quotient, minimum, symbol

A, B, C = map(symbol, "abc")


def test_equal_polynomials_are_equal_sizes():
    assert (A + B) * (A - B) == A * A - B * B
    assert A + 3 - A == 3
    assert A * B != A + B


def test_exact_quotient():
    assert exact_quotient((A + B) * C * 12, (A + B) * 4) == C * 3
    assert exact_quotient(A * 3, 2) is None
    assert exact_quotient(A + 1, A) is None
    assert exact_quotient(0, A) == 0
    assert exact_quotient(A, 0) is None


def test_floor_quotient_drops_only_a_constant_remainder():
    assert floor_quotient(A * 4 + 5, 2) == A * 2 + 2
    assert floor_quotient(A + 1, 2) != floor_quotient(A, 2)


def test_two_free_sizes_broadcast_to_neither():
    both = broadcast(A, B)
    assert both not in (A, B)
    assert both == broadcast(B, A) == broadcast(both, A)
    assert broadcast(A, 7) == 7
    assert broadcast(minimum(A, 512), A) == A
    with pytest.raises(ValueError, match="do not broadcast"):
        broadcast(2, 3)


def test_names_stay_short_in_a_deep_graph():
    size = A
    for _ in range(200):
        size = floor_quotient(size + B, 2)
    assert len(str(size)) < 100
