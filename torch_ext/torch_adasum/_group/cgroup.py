"""How much CPU time a container's limit, or any cgroup's, leaves this process."""

import contextlib
import math
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores. The tightest of this process's cgroup and those above it."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                own = Path(path.lstrip("/"))
                quota = min(quota, *(_quota_in(mount / each) for each in [own, *own.parents]))
    return quota


def _quota_in(folder: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and 1
        with contextlib.suppress(OSError):
            quota, period = " ".join((folder / each).read_text() for each in files).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf
