"""Reads the AVX-512 code that LLVM makes, which any x86 CPU can do."""

import re

import pytest

from graphweld.kernels.language import I8, I16, I32, I64, Pointer
from graphweld.kernels.language.jit import emit_object
from graphweld.kernels.machine import Machine, current_machine


def store_first_lane(code, wide, narrow, lanes):
    source, target = code.parameters(2)
    narrowed = (Pointer.at(source, wide).load(lanes) + 1).to(narrow)
    Pointer.at(target, narrow).store(narrowed, code.lane_numbers(lanes).equals(0))


@pytest.mark.skipif(not current_machine().is_x86, reason="LLVM is set up for the host's architecture alone")
@pytest.mark.parametrize(("wide", "narrow", "lanes"), [(I32, I8, 16), (I32, I16, 16), (I16, I8, 32), (I64, I32, 8)])
def test_one_lane_of_a_narrowed_vector_is_stored_under_its_mask(tmp_path, monkeypatch, wide, narrow, lanes):
    monkeypatch.setenv("GRAPHWELD_DUMP", str(tmp_path))
    machine = Machine(current_machine().triple, "icelake-server", "+avx512f,+avx512bw,+avx512vl")
    emit_object(machine, "store", store_first_lane, wide, narrow, lanes)
    (store,) = re.findall(r".*, \(%\w+\).*", (tmp_path / "store.s").read_text())
    assert "{%k" in store
