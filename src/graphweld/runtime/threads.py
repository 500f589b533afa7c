"""How many threads a session uses when it is not told."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def default_thread_count(root: Path = Path("/")) -> int:
    """The cores that this process may run on, but no more than its cgroup's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down, because a team of threads that outruns its quota is stopped as a whole.
    return max(1, min([cores, *(math.floor(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """Yield the limit, in cores, of this process's cgroup and of each one above it."""
    mount = root / "sys/fs/cgroup"
    for line in (_read(root / "proc/self/cgroup") or "0::/").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container often sees its own cgroup at the top of the mount, whatever path is listed.
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            if controllers:  # version 1
                for folder in (mount / controllers / level, mount / "cpu" / level):
                    yield from _ratio(_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us"))
            else:
                quota, _, period = _read(mount / level / "cpu.max").partition(" ")
                yield from _ratio(quota, period)


def _ratio(quota: str, period: str) -> Iterator[float]:
    if quota.isdecimal() and period.isdecimal() and int(period) > 0:  # no limit reads "max" or "-1"
        yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
