"""The cores and memory that this process may use."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from graphweld.system.affinity import usable_cpus
from graphweld.system.topology import ROOT, cores_of, cores_worth_using

_MEMORY_IF_UNKNOWN = 1 << 40
# So many are always used. On a small virtual machine every CPU counts, and what sysfs says of them may be made up.
_FEW_CPUS = 8


def default_thread_count(root: Path = ROOT) -> int:
    """One for each core that a run gains from. A second hyperthread shares the units that the first already fills."""
    cores = cores_worth_using(cores_of(frozenset(usable_cpus()), root))
    return min(max(len(cores), _FEW_CPUS), cpu_limit(root))


def cpu_limit(root: Path = ROOT) -> int:
    """The CPUs that this process may run on, but no more than its cgroup's quota pays for."""
    limits = [len(usable_cpus())]
    for folder in _cgroups(root, "cpu"):
        words = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):  # no limit reads "max" or "-1"
            # Rounded down, because a team of threads that outruns its quota is stopped as a whole.
            limits.append(int(words[0]) // int(words[1]))
    return max(1, min(limits))


@functools.cache
def memory_limit(root: Path = ROOT) -> int:
    """The bytes of the machine, or of the cgroup if that has fewer."""
    try:
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    except (AttributeError, ValueError, OSError):
        limits = [_MEMORY_IF_UNKNOWN]
    for folder in _cgroups(root, "memory"):
        words = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdecimal()]
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and of each one above it, in either version of cgroups."""
    for line in _read(root / "proc/self/cgroup") or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        # A container often sees its own cgroup at the top of the mount, whatever path is listed.
        group = PurePosixPath(path.lstrip("/"))
        for mount in {controllers, controller} if controllers else {""}:
            yield from (root / "sys/fs/cgroup" / mount / level for level in (group, *group.parents))


def _read(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
