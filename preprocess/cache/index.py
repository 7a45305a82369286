"""The decoder cache's bookkeeping: which files' pixels lie where in a store of fixed size."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ssdserve.free_list import FreeList, aligned

# lru evicts what was used longest ago; threshold keeps the first comers for good; largest
# evicts smaller images for a larger one.
Policy = Literal["lru", "threshold", "largest"]


@dataclass(frozen=True)
class CacheSettings:
    size_bytes: int = 0  # 0: off
    min_pixels: int = 0
    policy: Policy = "lru"
    batch_copy: bool = True  # one kernel for all of a batch's copies, not one copy each


@dataclass(eq=False, slots=True)
class Entry:
    digest: int
    file: bytes
    offset: int
    size: int  # of the pixels
    room: int  # taken in the store
    description: bytes  # whatever the owner needs to read the pixels again
    users: int = 1  # batches in flight that read or write it; it is not evicted under them
    valid: bool = False  # the batch that wrote it has finished, and the decoder vouched for it


class CacheIndex:
    """Keyed by content: found by a hash, confirmed by comparing the files' bytes."""

    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._free = FreeList(settings.size_bytes)
        self._entries: OrderedDict[int, Entry] = OrderedDict()  # least recently used first
        self.used_bytes = 0

    def find(self, digest: int, file: np.ndarray) -> Entry | None:
        """A hit is held until `release`."""
        entry = self._entries.get(digest)
        # startswith is a memcmp; == on a buffer compares byte by byte.
        if not (entry and entry.valid and len(entry.file) == len(file)):
            return None
        if not entry.file.startswith(file.data):
            return None
        self._entries.move_to_end(digest)
        entry.users += 1
        return entry

    def admit(
        self, digest: int, file: np.ndarray, pixels: int, size: int, description: bytes
    ) -> Entry | None:
        """Room for a newly decoded image, if the policy wants it; held until `release`."""
        # The file's copy on the host is charged too, so the store's size bounds both.
        room = aligned(max(size, len(file)), 256)
        settings = self._settings
        if digest in self._entries or pixels < settings.min_pixels or room > settings.size_bytes:
            return None
        while (offset := self._free.take(room)) is None:
            if (victim := self._victim(room)) is None:
                return None
            self._remove(victim)
        entry = Entry(digest, file.tobytes(), offset, size, room, description)
        self._entries[digest] = entry
        self.used_bytes += room
        return entry

    def release(self, entry: Entry, valid: bool) -> None:
        entry.users -= 1
        entry.valid |= valid
        if not entry.valid:
            self._remove(entry)

    def _victim(self, room: int) -> Entry | None:
        idle: Iterator[Entry] = (entry for entry in self._entries.values() if not entry.users)
        match self._settings.policy:
            case "lru":
                return next(idle, None)
            case "largest":
                smaller = (entry for entry in idle if entry.room < room)
                return min(smaller, key=lambda entry: entry.room, default=None)
            case "threshold":
                return None

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.digest]
        self._free.give_back(entry.offset, entry.room)
        self.used_bytes -= entry.room
