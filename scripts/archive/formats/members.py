"""An archive's list of files, as extracting it would leave them."""

import posixpath
from collections.abc import Callable
from typing import NamedTuple


class ArchiveMember(NamedTuple):
    """Its data lie from `start` to `end`; in a compressed tar, of the decompressed whole."""

    start: int
    end: int
    name: str
    size: int  # once unpacked
    unpack: Callable[[memoryview], bytes | memoryview] | None = None  # raises if it is damaged
    fault: str = ""  # why it cannot be read
    is_link: bool = False  # a symbolic one, or a hard one whose file is not in the archive


def path_of(name: str) -> str:
    """Where extraction puts it. Of the members that share a path, the last counts."""
    plain = name[:1] not in "./" and "/." not in name and "//" not in name
    return name if plain else posixpath.normpath(f"/{name}").lstrip("/")
