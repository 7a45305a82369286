"""How much memory this process and its children may use."""

from pathlib import Path

from ssdserve.server.system.cgroups import setting

_UNLIMITED = 1 << 60  # version 1 spells "no limit" as a number above this


def memory_limit(root: Path = Path("/")) -> int | None:
    """A container's or a service's limit in bytes, if there is one."""
    found = setting(root, "memory.max", "memory/memory.limit_in_bytes")
    limits = [int(words[0]) for words in found if words and words[0].isdigit()]
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)
