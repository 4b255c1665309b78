"""How many cores this process can keep busy."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from onert_train.backends.machine import control_groups


def usable_cores(root: Path = Path("/")) -> int:
    """Threads beyond a container's quota would spend it on waiting for each other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(min([cores, *_quotas(root)])), 1)


def _quotas(root: Path) -> Iterator[float]:
    """In cores: the limit of the process's control group and of each one above it, in cgroup v2 or v1."""
    for folder, version in control_groups("cpu", root):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        # A missing file, "max" and -1 all mean that there is no limit.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0 and period > 0:
                yield quota / period
