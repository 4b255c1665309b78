"""What the machine, and the container that the process may be in, allow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

# By cgroup version: the limits, the use, and how the counts that include the groups below begin.
_MEMORY_FILES = {
    1: (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    2: (("memory.max", "memory.high"), "memory.current", ""),
}
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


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
    sizes = _sizes(root / "proc/meminfo")
    limits = [sizes.get("MemTotal", inf)]
    for folder, version in control_groups("memory", root):
        with suppress(OSError, ValueError):  # A missing file and "max" mean that there is no limit.
            limits.append(
                int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())
            )
    return min(limits) + sizes.get("SwapTotal", 0)


def free_bytes(root: Path = Path("/"), *, with_swap: bool = False) -> float:
    """Returns what the process can hold: its own, and what nobody needs. Infinite if unknown."""
    own = _sizes(root / "proc/self/status")
    if not {"RssAnon", "VmHWM"} <= own.keys():
        return inf
    free = [_sizes(root / "proc/meminfo").get("MemAvailable", inf)]
    for folder, version in control_groups("memory", root):
        limits, usage, prefix = _MEMORY_FILES[version]
        for limit in limits:
            with suppress(OSError, ValueError):  # A missing file and "max" mean that there is no limit.
                most, used = (int((folder / name).read_text()) for name in (limit, usage))
                counts = _sizes(folder / "memory.stat")
                cached = sum(counts.get(prefix + name, 0) for name in _RECLAIMABLE)
                # Groups count in batches, so the use that they state may be below the process's own.
                free.append(most - max(used - cached, own["RssAnon"]))
    return max(min(free), 0) + own["RssAnon"] + (_free_swap(root) if with_swap else 0)


def _free_swap(root: Path) -> int:
    free = [_sizes(root / "proc/meminfo").get("SwapFree", 0)]
    for folder, _ in control_groups("memory", root):
        with suppress(OSError, ValueError):
            most, used = (int((folder / f"memory.swap.{name}").read_text()) for name in ("max", "current"))
            free.append(max(most - used, 0))
    return min(free)


def _sizes(path: Path) -> dict[str, int]:
    """Reads lines of a name and a size. Empty if there is no such file."""
    with suppress(OSError):
        lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", path.read_text(errors="replace"), re.MULTILINE)
        return {name: int(count) * (1024 if unit else 1) for name, count, unit in lines}
    return {}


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
