import os

import pytest

from graphweld.runtime.resources import default_thread_count, memory_limit


def write_cgroups(root, groups, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a", {"a/memory.max": "max\n", "memory.max": "1000\n"}),
        ("2:memory:/a", {"memory/a/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": str(2**63)}),
    ],
)
def test_the_memory_limit_follows_the_cgroup(tmp_path, groups, files):
    write_cgroups(tmp_path, groups, files)
    assert memory_limit(tmp_path) == 1000


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/", {"cpu.max": "nonsense"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/a\n2:memory:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "10000"}, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_default_follows_affinity_and_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)), raising=False)
    write_cgroups(tmp_path, groups, files)
    assert default_thread_count(tmp_path) == expected
