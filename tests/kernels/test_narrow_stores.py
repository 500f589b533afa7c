"""Reads the AVX-512 code that LLVM makes, which any x86 CPU can do."""

import re

import pytest

from graphweld.kernels.language import F32, I8, I16, I32, Pointer
from graphweld.kernels.language.compilation import emit_object
from graphweld.kernels.machine import Machine, current_machine


def store_first_lane(code, narrow):
    source, target = code.parameters(2)
    narrowed = (Pointer.at(source, F32).load(code.lanes) + 1.0).reinterpret(I32).to(narrow)
    Pointer.at(target, narrow).store(narrowed, code.lane_numbers().equals(0))


@pytest.mark.skipif(not current_machine().is_x86, reason="LLVM is set up for the host's architecture alone")
@pytest.mark.parametrize(("narrow", "scalar_stores"), [(I8, "movb|pextrb"), (I16, "movw|pextrw")])
def test_one_lane_of_a_narrowed_vector_is_stored_at_its_new_width(tmp_path, monkeypatch, narrow, scalar_stores):
    monkeypatch.setenv("GRAPHWELD_DUMP", str(tmp_path))
    machine = Machine(current_machine().triple, "icelake-server", "+avx512f,+avx512bw,+avx512vl")
    emit_object(machine, "store", store_first_lane, narrow)
    (store,) = re.findall(r".*, \(%\w+\).*", (tmp_path / "store.s").read_text())
    assert "{%k" in store or re.search(scalar_stores, store)
