"""What the machine, and the container that the process may be in, allow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path


def control_groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Returns the folder of the process's control group and of each one above it, with its cgroup version."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return
    for line in memberships:
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each, 1 if controllers else 2


def memory_bytes(root: Path = Path("/")) -> float:
    """Returns the most that the process could ever hold, swap included. Infinite if the system does not say."""
    sizes: dict[str, int] = {}
    with suppress(OSError):
        lines = re.findall(r"(\w+): +(\d+) kB", (root / "proc/meminfo").read_text())
        sizes = {name: 1024 * int(count) for name, count in lines}
    limits = [sizes.get("MemTotal", inf)]
    for folder, version in control_groups("memory", root):
        with suppress(OSError, ValueError):  # A missing file and "max" mean that there is no limit.
            limits.append(
                int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())
            )
    return min(limits) + sizes.get("SwapTotal", 0)


@cache
def data_cache_bytes(root: Path = Path("/")) -> dict[int, int]:
    """Returns by level a core's share of each data cache that the system reports."""
    sizes = {}
    for folder in root.glob("sys/devices/system/cpu/cpu0/cache/index*"):
        with suppress(OSError, ValueError):  # Many Arm boards list their caches without a size.
            kind, level, size, cores = [
                (folder / name).read_text().strip() for name in ("type", "level", "size", "shared_cpu_map")
            ]
            if kind != "Instruction":
                sharers = max(int(cores.replace(",", ""), 16).bit_count(), 1)
                sizes[int(level)] = 1024 * int(size.removesuffix("K")) // sharers
    return sizes
