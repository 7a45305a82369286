"""The decoder cache's bookkeeping: which files' pixels lie where in a store of fixed size."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ssdserve.system.free_list import FreeList, aligned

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
class CacheEntry:
    """Its room holds the pixels, and after them the file that they came from."""

    digest: int
    file_size: int
    offset: int
    size: int  # of the pixels
    room: int  # taken in the store
    description: bytes  # whatever the owner needs to read the pixels again
    users: int = 1  # batches in flight that read or write it; it is not evicted under them
    written: bool = False  # the batch that wrote it has finished
    spoilt: bool = False  # the decoder flagged it, or another file has its digest


class CacheIndex:
    """A digest finds a candidate, which the owner confirms by comparing the files' bytes."""

    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._free = FreeList(settings.size_bytes)
        self._entries: OrderedDict[int, CacheEntry] = OrderedDict()  # least recently used first
        self.used_bytes = 0

    def find(self, digest: int, file_size: int) -> CacheEntry | None:
        """A candidate is held until `release`."""
        entry = self._entries.get(digest)
        if not (entry and entry.written and not entry.spoilt and entry.file_size == file_size):
            return None
        self._entries.move_to_end(digest)
        entry.users += 1
        return entry

    def find_all(self, digests: np.ndarray, file_sizes: np.ndarray) -> list[CacheEntry | None]:
        return list(map(self.find, digests.tolist(), file_sizes.tolist()))

    def admit(
        self, digest: int, file_size: int, pixels: int, size: int, description: bytes
    ) -> CacheEntry | None:
        """Room for a newly decoded image, if the policy wants it; held until `release`."""
        room, settings = aligned(size + file_size, 256), self._settings
        if not digest or digest in self._entries:
            return None
        if pixels < settings.min_pixels or room > settings.size_bytes:
            return None
        while (offset := self._free.take(room)) is None:
            if (victim := self._victim(room)) is None:
                return None
            self._remove(victim)
        entry = self._entries[digest] = CacheEntry(
            digest, file_size, offset, size, room, description
        )
        self.used_bytes += room
        return entry

    def release(self, entry: CacheEntry, valid: bool) -> None:
        entry.users -= 1
        entry.written = True
        entry.spoilt |= not valid
        if entry.spoilt and not entry.users:
            self._remove(entry)

    def _victim(self, room: int) -> CacheEntry | None:
        idle: Iterator[CacheEntry] = (entry for entry in self._entries.values() if not entry.users)
        match self._settings.policy:
            case "lru":
                return next(idle, None)
            case "largest":
                smaller = (entry for entry in idle if entry.room < room)
                return min(smaller, key=lambda entry: entry.room, default=None)
            case "threshold":
                return None

    def _remove(self, entry: CacheEntry) -> None:
        del self._entries[entry.digest]
        self._free.give_back(entry.offset, entry.room)
        self.used_bytes -= entry.room
