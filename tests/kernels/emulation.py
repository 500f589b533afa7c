"""Runs the code for AVX-512 on a CPU with AVX2.

LLVM splits wide vectors by itself. Written instructions run on each half, and those that AVX2 lacks are modelled.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from llvmlite import ir

from graphweld.kernels import machine
from graphweld.kernels.language import F32, I16, I32, Code, Term

AVX512 = "avx2 fma f16c avx512f avx512dq avx512bw avx512vl"
CPUS = {
    "skylake-avx512": AVX512,
    "icelake-server": f"{AVX512} avx512vnni",
    "znver4": f"{AVX512} avx512vnni avx512bf16",
    "alderlake": "avx2 fma f16c avxvnni",
}


@dataclass(frozen=True)
class Pretender(machine.Machine):
    pretends: str

    def has(self, feature):
        return feature in CPUS[self.pretends].split()

    @property
    def has_spare_adders(self):
        return self.pretends == "znver4"


def every(vector, first, step):
    return vector.shuffle(range(first, vector.lanes, step))


def join(low, high):
    return low.shuffle(range(2 * low.lanes), high)


# `vpdpbusd`, on the even bytes and then the odd ones. LLVM takes minutes over the same in its own operations.
DOT_BYTES = (
    "vpsllw $$8, $5, $1; vpsrlw $$8, $1, $1; vpsllw $$8, $6, $2; vpsraw $$8, $2, $2; vpmaddwd $1, $2, $1;"
    "vpsrlw $$8, $5, $2; vpsraw $$8, $6, $3; vpmaddwd $2, $3, $2; vpaddd $1, $0, $0; vpaddd $2, $0, $0"
)


def dot_bfloat16(sums, left, right):
    left, right = ((side.reinterpret(I16).to(I32) << 16).reinterpret(F32) for side in (left, right))
    return sums + every(left * right, 0, 2) + every(left * right, 1, 2)


def round_to_bfloat16(low, high):
    bits = join(low, high).reinterpret(I32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16).reinterpret(F32)


def permute(table, index):
    builder = table.builder
    result = table.raw
    for lane in range(table.lanes):
        picked = builder.extract_element(table.raw, (index & 15).lane(lane).raw)
        result = builder.insert_element(result, picked, I32(lane))
    return Term(builder, result)


def scale_by_power(x, power, *_):
    whole = power.at_least(-254.0).to(I32)
    first, second = (((part + 127) << 23).reinterpret(F32) for part in (whole >> 1, whole - (whole >> 1)))
    return power.differs(power).select(power, x * first * second)


MODELS = {
    "llvm.x86.avx512.mask.scalef.ps.512": scale_by_power,
    "vdpbf16ps $3, $2, $0": dot_bfloat16,
    "vcvtne2ps2bf16 $1, $2, $0": round_to_bfloat16,
    "llvm.x86.avx512.permvar.sf.512": permute,
}


def pretend(monkeypatch, cpu):
    host = machine.current_machine()
    if not (host.has("avx2") and host.has("f16c")):
        pytest.skip("the emulation needs AVX2")
    pretender = Pretender(host.triple, "x86-64", "+avx2,+fma,+f16c", cpu)
    assembly, update, intrinsic = Code.assembly, Code.update, Code.intrinsic

    def in_halves(run, operands):
        halves = np.split(np.arange(16), 2)
        return join(*(run(*(operand.shuffle(half.tolist()) for operand in operands)) for half in halves))

    def emulated_assembly(code, text, constraints, result, *operands):
        if text in MODELS:
            return MODELS[text](*operands)
        if not isinstance(result, ir.VectorType) or result.count != 16:
            return assembly(code, text, constraints, result, *operands)
        half = ir.VectorType(result.element, 8)
        return in_halves(lambda *parts: assembly(code, text, constraints, half, *parts), operands)

    def emulated_update(code, register, text, *inputs, temporaries=0):
        if text == "vpdpbusd $3, $2, $0":
            text, temporaries = DOT_BYTES, 3
        if text in MODELS or register.lanes != 16:
            return update(code, register, text, *inputs, temporaries=temporaries)
        operands = register, *inputs
        return in_halves(lambda first, *rest: update(code, first, text, *rest, temporaries=temporaries), operands)

    def emulated_intrinsic(code, name, result, *operands):
        if name == "llvm.x86.avx512.vpdpbusd.256":
            return update(code, operands[0], DOT_BYTES, *operands[1:], temporaries=3)
        return MODELS[name](*operands) if name in MODELS else intrinsic(code, name, result, *operands)

    monkeypatch.setattr(machine, "_machine", lambda _: pretender)
    monkeypatch.setattr(Code, "assembly", emulated_assembly)
    monkeypatch.setattr(Code, "update", emulated_update)
    monkeypatch.setattr(Code, "intrinsic", emulated_intrinsic)
    monkeypatch.setattr(Code, "load_by", lambda code, _, word: Term.splat(word[0], code.lanes))
    monkeypatch.setenv("GRAPHWELD_ONEDNN", "0")
