import os

import pytest

from onert_train.backends.machine import data_cache_bytes
from onert_train.compiler.target import usable_cores


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("nonsense", {}, 8),
    ],
)
def test_affinity_and_quotas(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("capacities", "allowed", "cores"),
    [
        ([1024] * 4, range(4), 4),
        ([414] * 4 + [1024] * 4, range(8), 4),
        ([414] * 4 + [1024] * 4, range(4), 4),
        ([485] * 4 + [1024] * 2, range(6), 6),
        ([260] * 4 + [870] * 3 + [1024], range(8), 4),
        ([1024, ""], range(2), 2),
    ],
)
def test_little_cores_count_only_where_they_shorten_equal_shares(
    capacities, allowed, cores, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed), raising=False)
    for core, capacity in enumerate(capacities):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{core}").mkdir(parents=True)
        (folder / "cpu_capacity").write_text(f"{capacity}\n")
    assert usable_cores(tmp_path) == cores


def test_cores_divide_the_data_caches_that_they_share(tmp_path):
    caches = [
        ("Data", 1, "48K", "00000001,00000001"),
        ("Instruction", 1, "32K", "1"),
        ("Unified", 2, "2048K", "f"),
        ("Unified", 3, "", "ff"),
    ]
    for index, values in enumerate(caches):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}").mkdir(parents=True)
        for name, value in zip(("type", "level", "size", "shared_cpu_map"), values, strict=True):
            (folder / name).write_text(f"{value}\n")
    assert data_cache_bytes(tmp_path) == {1: 24 * 1024, 2: 512 * 1024}
