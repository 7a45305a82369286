"""How many cores this process may really use."""

import math
import os
import sys
from pathlib import Path

from ssdserve.system.cgroups import setting


def cpu_limit(root: Path = Path("/")) -> int:
    """The affinity mask's cores, or fewer under a container's or a service's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return max(1, math.ceil(min([len(os.sched_getaffinity(0)), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    limits = setting(root, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return [int(pair[0]) / int(pair[1]) for pair in limits if len(pair) == 2 and pair[0].isdigit()]
