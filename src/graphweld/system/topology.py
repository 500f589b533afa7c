"""Which CPUs share a core, which cores are slow, and what caches and memory they have, as Linux's sysfs tells."""

import collections
import contextlib
import functools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
# Arm's little cores are rated at a fifth to a half of the fastest, and its middle ones at three quarters or more.
_SLOW_CAPACITY = 0.6
# Some hypervisors report no size, or that every CPU shares one first-level cache.
_LEAST_CACHE = 16 << 10


class Core(NamedTuple):
    node: int
    is_slow: bool
    cpus: frozenset[int]  # its hyperthreads


class Caches(NamedTuple):
    """A core's share of the first two levels of data cache, in bytes. Where sysfs says nothing, these are usual."""

    first: int = 32 << 10
    second: int = 1 << 20


@functools.lru_cache(8)
def cores_of(cpus: frozenset[int], root: Path = ROOT) -> tuple[Core, ...]:
    """The cores that these CPUs lie on. Where sysfs says nothing, each CPU is a fast core of node 0."""
    devices = root / "sys/devices"
    nodes = {
        cpu: int(path.parent.name.removeprefix("node"))
        for path in devices.glob("system/node/node[0-9]*/cpulist")
        for cpu in _read_list(path)
    }
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in cpus}
    capacities = {cpu: max(_read_list(folder / "cpu_capacity"), default=0) for cpu, folder in folders.items()}
    least = _SLOW_CAPACITY * max(capacities.values(), default=0)
    slow = _read_list(devices / "cpu_atom/cpus") | {cpu for cpu in cpus if 0 < capacities[cpu] < least}
    cores, left = [], set(cpus)
    for cpu in sorted(cpus):
        if cpu in left:
            siblings = _read_list(folders[cpu] / "topology/thread_siblings_list") & left | {cpu}
            cores.append(Core(nodes.get(cpu, 0), cpu in slow, frozenset(siblings)))
            left -= siblings
    return tuple(cores)


def cores_worth_using(cores: Collection[Core]) -> list[Core]:
    """Every step waits for its last task, so slow cores join only where they are at least twice as many as the fast."""
    fast = [core for core in cores if not core.is_slow]
    return fast if len(cores) < 3 * len(fast) else list(cores)


def caches_of(cores: Collection[Core], root: Path = ROOT) -> Caches:
    """Of the first core that is worth using."""
    cpu, sizes = min(cores_worth_using(cores)[0].cpus), dict(enumerate(Caches(), 1))
    for folder in (root / f"sys/devices/system/cpu/cpu{cpu}/cache").glob("index[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            sharers = _read_list(folder / "shared_cpu_list") | {cpu}
            share = (int(size.removesuffix("K")) << 10) // sum(not sharers.isdisjoint(core.cpus) for core in cores)
            if kind != "Instruction" and share >= _LEAST_CACHE:
                sizes[int(level)] = share
    return Caches(sizes[1], sizes[2])


def homes(cores: Collection[Core], threads: int) -> list[frozenset[int]]:
    """The CPUs that each thread of a team may run on.

    Neighbours in a team work on neighbouring rows and help each other first, so they are kept on one node. A team that
    fits a node is left to the system, which alone knows where other processes run.
    """
    by_node: dict[int, frozenset[int]] = collections.defaultdict(frozenset)
    for core in cores:
        by_node[core.node] |= core.cpus
    nodes = sorted(core.node for core in cores_worth_using(cores))
    if threads <= max(collections.Counter(nodes).values()):
        return [frozenset[int]().union(*by_node.values())] * threads
    return [by_node[nodes[place * len(nodes) // threads]] for place in range(threads)]


def _read_list(path: Path) -> set[int]:
    """Such as `0-3,8`."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in path.read_text().split(",")]
    except (OSError, ValueError):
        return set()
    return {number for span in spans for number in range(span[0], span[-1] + 1)}
