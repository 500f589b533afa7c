import os

import pytest

from graphweld.runtime.resources import cpu_limit, default_thread_count
from graphweld.system.topology import caches_of, cores_of, homes
from tests.runtime.test_serving import run_script


def siblings(lists):
    return {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(lists)}


def capacities(values):
    return {f"system/cpu/cpu{cpu}/cpu_capacity": value for cpu, value in enumerate(values)}


def hybrid(fast, slow):
    pairs = [f"{cpu & ~1}-{cpu | 1}" for cpu in range(2 * fast)]
    return siblings([*pairs, *range(2 * fast, 2 * fast + slow)]) | {
        "cpu_atom/cpus": f"{2 * fast}-{2 * fast + slow - 1}"
    }


TWO_SOCKETS = siblings(f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)) | {
    "system/node/node0/cpulist": "0-3,8-11",
    "system/node/node1/cpulist": "4-7,12-15",
    "system/node/node2/cpulist": "",  # memory without cores
}


def write_tree(root, files):
    for name, text in files.items():
        path = root / "sys/devices" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("files", "cpus", "expected"),
    [
        ({}, range(12), 12),
        (siblings(["nonsense"] * 12), range(12), 12),
        (TWO_SOCKETS, range(16), 8),
        (TWO_SOCKETS, [0, 8, 9], 3),
        (hybrid(10, 8), range(28), 10),
        (hybrid(6, 8), range(20), 8),
        (hybrid(8, 16), range(32), 24),
        (hybrid(8, 16), range(16, 28), 12),
        (capacities([400] * 4 + [870] * 6 + [1024] * 4), range(14), 10),
        (capacities([1024] * 12), range(12), 12),
    ],
)
def test_the_default_counts_the_cores_that_a_run_gains_from(tmp_path, monkeypatch, files, cpus, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(cpus), raising=False)
    write_tree(tmp_path, files)
    assert (default_thread_count(tmp_path), cpu_limit(tmp_path)) == (expected, len(cpus))


def test_only_a_team_that_outgrows_a_node_is_bound(tmp_path):
    write_tree(tmp_path, TWO_SOCKETS)
    cores, first, second = (
        cores_of(frozenset(range(16)), tmp_path),
        {0, 1, 2, 3, 8, 9, 10, 11},
        {4, 5, 6, 7, 12, 13, 14, 15},
    )
    assert homes(cores, 4) == [first | second] * 4
    assert homes(cores, 6) == [first] * 3 + [second] * 3
    assert homes(cores, 16) == [first] * 8 + [second] * 8


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two CPUs to bind to")
def test_workers_start_on_their_nodes_and_the_caller_stays_free(tmp_path):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    write_tree(tmp_path, {"system/node/node0/cpulist": first, "system/node/node1/cpulist": second})
    run_script(
        f"""
        import pathlib
        from graphweld.kernels.threads import pool
        os.sched_setaffinity(0, {{{first}, {second}}})
        pool.cores_of = lambda cpus, read=pool.cores_of: read(cpus, pathlib.Path({str(tmp_path)!r}))
        gw.compile(encoder(128), threads=4).run(encoder_feeds(2, 96))
        masks = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        assert (masks.count({{{first}}}), masks.count({{{second}}})) == (1, 2), masks
        assert os.sched_getaffinity(0) == {{{first}, {second}}}
        """
    )


def cache(index, level, kind, size, sharers, cpu=0):
    facts = {"level": level, "type": kind, "size": size, "shared_cpu_list": sharers}
    return {f"system/cpu/cpu{cpu}/cache/index{index}/{name}": text for name, text in facts.items()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (32, 1024)),
        (hybrid(2, 0) | cache(0, 1, "Data", "48K", "0-1") | cache(2, 2, "Unified", "1280K", "0-1"), (48, 1280)),
        (cache(1, 1, "Instruction", "64K", "0") | cache(2, 2, "Unified", "2048K", "0-3"), (32, 512)),
        (
            capacities([200, 200, 1024, 1024])
            | cache(2, 2, "Unified", "128K", "0")
            | cache(2, 2, "Unified", "256K", "2", 2),
            (32, 256),
        ),
        (cache(0, 1, "Data", "32K", "0-3") | cache(2, 2, "Unified", "unknown", "0"), (32, 1024)),
    ],
    ids=["unknown", "hyperthreads", "a cluster", "little cores first", "nonsense"],
)
def test_a_core_has_its_share_of_the_caches(tmp_path, files, expected):
    write_tree(tmp_path, files)
    caches = caches_of(cores_of(frozenset(range(4)), tmp_path), tmp_path)
    assert caches == tuple(size << 10 for size in expected)
