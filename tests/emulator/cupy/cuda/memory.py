"""Device and pinned memory."""

import ctypes
import mmap
import weakref

import numpy as np

TOTAL_BYTES = 8 << 30
_ALIGNMENT = 256
_JUNK = 0x7F
_JUNK_BYTES = 32 << 20  # beyond this, pages stay untouched and so cost nothing
_allocations = weakref.WeakValueDictionary()
_libc = ctypes.CDLL(None)


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """Lies between two pages that fault when touched."""

    device_id = 0

    def __init__(self, size):
        if size > TOTAL_BYTES - used_bytes():
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        self.size = size
        padded = size + -size % _ALIGNMENT
        end = mmap.PAGESIZE + padded + -padded % mmap.PAGESIZE
        self._mapping = mmap.mmap(-1, end + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        start = np.frombuffer(self._mapping, np.uint8).ctypes.data
        for guard in (start, start + end):
            _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0)
        self.ptr = start + end - padded
        ctypes.memset(self.ptr, _JUNK, min(padded, _JUNK_BYTES))
        _allocations[self.ptr] = self


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = int(ptr), int(size), owner


class MemoryPointer:
    device_id = 0

    def __init__(self, mem, offset):
        self.mem = mem
        self.ptr = mem.ptr + int(offset)

    def __int__(self):
        return self.ptr

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)


class PinnedMemoryPointer(mmap.mmap):
    @property
    def ptr(self):
        return np.frombuffer(self, np.uint8).ctypes.data


class MemoryPool:
    """Keeps nothing: memory goes back to the system as soon as it is dropped."""

    def malloc(self, size):
        return alloc(size)

    def used_bytes(self):
        return used_bytes()

    total_bytes = used_bytes

    def free_all_blocks(self, stream=None):
        pass


get_default_memory_pool = get_default_pinned_memory_pool = MemoryPool


def alloc(size):
    return MemoryPointer(Memory(int(size)), 0)


def alloc_pinned_memory(size):
    return PinnedMemoryPointer(-1, max(size, 1), mmap.MAP_PRIVATE)


def used_bytes():
    return sum(block.size for block in _live_blocks())


def on_device(address, size=1):
    return any(0 <= address - block.ptr <= block.size - size for block in _live_blocks())


def bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _live_blocks():
    blocks = [reference() for reference in _allocations.valuerefs()]
    return [block for block in blocks if block is not None]
