"""What the machine, and the container that the process may be in, allow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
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
