"""Memory that a front end shares with the workers. It has no name, so it dies with them."""

import ctypes
import mmap
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ssdserve.system.free_list import FreeList

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


class Mapping(NamedTuple):
    memory: memoryview
    address: int


def map_shared(descriptor: int) -> Mapping:
    """The whole file. It stays mapped for as long as any view of it lives."""
    array = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    return Mapping(array.data, array.ctypes.data)


def nameless_file(size: int) -> int:
    """A descriptor. On Linux it takes no room in /dev/shm or /tmp."""
    if sys.platform == "linux":
        # Python has no os.memfd_create if it was built for an old glibc, as conda's can be.
        if (descriptor := _LIBC.memfd_create(b"ssdserve", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    os.ftruncate(descriptor, size)
    return descriptor


@dataclass(slots=True)
class Slot:
    memory: memoryview
    address: int
    offset: int  # in the arena
    spill: int | None  # or else the descriptor of a file of its own


class SharedArena:
    """Workers register the arena with CUDA once. What does not fit spills into a file of its own,
    so the arena need not be sized for the largest image."""

    def __init__(self, size: int) -> None:
        self.descriptor = nameless_file(size)
        self._memory, self._address = map_shared(self.descriptor)
        self._free = FreeList(size)

    def take(self, size: int) -> Slot:
        offset = self._free.take(size)
        if offset is None:
            return self.spill(size)
        return Slot(self._memory[offset : offset + size], self._address + offset, offset, None)

    def spill(self, size: int) -> Slot:
        descriptor = nameless_file(size)
        return Slot(*map_shared(descriptor), 0, descriptor)

    def give_back(self, slot: Slot) -> None:
        if slot.spill is None:
            self._free.give_back(slot.offset, len(slot.memory))
        else:
            os.close(slot.spill)

    def close(self) -> None:
        os.close(self.descriptor)
