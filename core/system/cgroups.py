"""Reads the control groups that bound this process."""

from pathlib import Path

_UNLIMITED = 1 << 60  # version 1 spells "no limit" as a number above this


def memory_limit(root: Path = Path("/")) -> int | None:
    """A container's or a service's limit in bytes, if there is one."""
    found = setting(root, "memory.max", "memory/memory.limit_in_bytes")
    limits = [int(words[0]) for words in found if words and words[0].isdigit()]
    return min((limit for limit in limits if limit < _UNLIMITED), default=None)


def setting(root: Path, name: str, *version_1_files: str) -> list[list[str]]:
    """The setting's words in our own group, in each group above it, and in version 1's files."""
    groups = root / "sys/fs/cgroup"
    own = [line[3:] for line in _read(root / "proc/self/cgroup") if line.startswith("0::/")]
    group = Path(own[0] if own else "/")
    found = [_read(groups / each.relative_to("/") / name) for each in (group, *group.parents)]
    return [*found, [word for file in version_1_files for word in _read(groups / file)]]


def _read(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else []
