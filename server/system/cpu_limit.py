"""How many cores this process may really use."""

import math
import os
import sys
from pathlib import Path


def cpu_limit(root: Path = Path("/")) -> int:
    """The affinity mask's cores, or fewer under a container's or a service's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    groups = root / "sys/fs/cgroup"
    limits = [_read(groups / "cpu/cpu.cfs_quota_us") + _read(groups / "cpu/cpu.cfs_period_us")]
    own = [line[3:] for line in _read(root / "proc/self/cgroup") if line.startswith("0::/")]
    group = Path(own[0] if own else "/")
    limits += [_read(groups / g.relative_to("/") / "cpu.max") for g in (group, *group.parents)]
    return [int(pair[0]) / int(pair[1]) for pair in limits if len(pair) == 2 and pair[0].isdigit()]


def _read(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
