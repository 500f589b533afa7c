import threading

import pytest

from graphweld.kernels.language import jit
from graphweld.kernels.language.compilation import Compilation
from graphweld.kernels.language.jit import native_function
from graphweld.kernels.store import Store


def weighted_sum(code, offset):
    """Of more arguments than fit in registers."""
    code.leave(sum((word * (index + 1) for index, word in enumerate(code.parameters(10))), code.integer(offset)))


WORDS, TOTAL = range(1, 11), 385


@pytest.fixture(autouse=True)
def nothing_is_cached(monkeypatch):
    monkeypatch.setenv("GRAPHWELD_CACHE_SIZE", "0")
    monkeypatch.setattr(jit, "_loaded", {})


def test_routines_are_compiled_at_the_same_time(monkeypatch):
    both, run = threading.Barrier(2, timeout=60), Compilation.run
    monkeypatch.setattr(Compilation, "run", lambda self: (both.wait(), run(self)))
    store = Store(2)
    with store.compiling_in_background():
        addresses = [store.routine(weighted_sum, offset) for offset in range(40)]
    assert [native_function(address, 10)(*WORDS) for address in addresses] == list(range(TOTAL, TOTAL + 40))
    assert len(store.code) == 40


def test_an_address_can_be_called_before_its_code_is_ready():
    store = Store(2)
    with store.compiling_in_background():
        assert native_function(store.routine(weighted_sum, 100), 10)(*WORDS) == TOTAL + 100
        assert store.run(weighted_sum, (101,), *WORDS) == TOTAL + 101


def test_no_thread_is_needed(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    store = Store(2)
    with store.compiling_in_background():
        address = store.routine(weighted_sum, 200)
    assert native_function(address, 10)(*WORDS) == TOTAL + 200


def test_a_failure_reaches_the_caller_and_leaves_no_stub(monkeypatch):
    store = Store(2)
    with monkeypatch.context() as patch:
        patch.setattr(Compilation, "run", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError), store.compiling_in_background():
            store.routine(weighted_sum, 300)
    assert store.run(weighted_sum, (300,), *WORDS) == TOTAL + 300
