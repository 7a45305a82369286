"""Tunes and reads the C allocator, for processes that pass megabytes a message."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def keep_freed_memory() -> None:
    """Have glibc reuse freed buffers. By default it returns each to the kernel, and every
    message then pays a page fault for each 4 kB of each copy."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_TOP_PAD, 16 << 20)
        # Else each of gRPC's threads keeps the most that it ever held, and memory creeps up.
        mallopt(_M_ARENA_MAX, 1)


class _Usage(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


@cache
def _mallinfo() -> Callable[[], _Usage]:
    if (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return _Usage
    mallinfo.restype = _Usage
    return mallinfo


def heap_bytes() -> int:
    """Allocated and not yet freed. Only glibc 2.33 and later tell; elsewhere it is 0."""
    usage = _mallinfo()()
    return usage.uordblks + usage.hblkhd
