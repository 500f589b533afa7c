"""What this CPU can do, narrowed by `GRAPHWELD_ISA`."""

import ctypes
import functools
import hashlib
import os
import sys
from dataclasses import dataclass, field, replace

import llvmlite
import llvmlite.binding as llvm

from graphweld.errors import GraphweldError
from graphweld.system.caching import cached_property
from graphweld.system.sources import source_digest
from graphweld.system.topology import Caches, caches_of, cores_of

_X86_LEVELS = {
    "avx512": "+avx2,+fma,+f16c,+avx512f,+avx512dq,+avx512bw,+avx512vl",
    "avx2": "+avx2,+fma,+f16c",
    "sse": "+sse2",
}
# LLVM's list for Linux on Arm lacks most of these. Each is a bit of AT_HWCAP or AT_HWCAP2.
_ARM_CAPABILITIES = {"neon": (16, 1), "lse": (16, 8), "dotprod": (16, 20), "i8mm": (26, 13), "bf16": (26, 14)}


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    caches: Caches = field(default_factory=Caches, kw_only=True)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @cached_property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @cached_property
    def lanes(self) -> int:
        """How many float32 values a vector holds."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @cached_property
    def registers(self) -> int:
        return 32 if self.lanes == 16 or self.is_arm else 16

    @cached_property
    def has_spare_adders(self) -> bool:
        """Whether vector additions run on pipes of their own, beside the multiply-adds, as on AMD's Zen."""
        return self.lanes == 16 and self.cpu.startswith("znver")


def current_machine() -> Machine:
    return _machine(os.environ.get("GRAPHWELD_ISA", "").lower())


def fingerprint() -> str:
    """Machine code and packed weights may be reused only where this is equal."""
    return _fingerprint(current_machine())


@functools.cache
def _machine(limit: str) -> Machine:
    caches = caches_of(cores_of(frozenset(range(os.cpu_count() or 1))))
    host = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), _host_features(), caches=caches)
    if limit not in ("", "neon", *_X86_LEVELS):
        raise GraphweldError(f"GRAPHWELD_ISA is {limit!r}, but must be one of {', '.join(_X86_LEVELS)} or neon")
    # The setting is an upper limit, so one that this CPU cannot reach changes nothing.
    features = _X86_LEVELS.get(limit, "")
    if features and host.is_x86 and all(host.has(feature[1:]) for feature in features.split(",")):
        return replace(host, cpu="x86-64", features=features)
    if limit == "neon" and host.is_arm:
        return replace(host, cpu="generic", features="+neon")
    if host.is_arm and sys.platform == "linux":
        return replace(host, features=",".join(filter(None, [host.features, *_arm_features()])))
    return host


def _arm_features() -> list[str]:
    read = ctypes.CDLL(None).getauxval
    return [f"{'+' if read(word) >> bit & 1 else '-'}{name}" for name, (word, bit) in _ARM_CAPABILITIES.items()]


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot read them on every system, and the CPU's name then implies them
        return ""


@functools.cache
def _fingerprint(machine: Machine) -> str:
    return hashlib.sha256(f"{machine} {llvmlite.__version__} {source_digest('kernels')}".encode()).hexdigest()[:32]
