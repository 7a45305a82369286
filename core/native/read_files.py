"""Reads many files while the GIL is released once, where Python would release it for each call."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ssdserve.native.library import Library

_NOT_READ = -1
_read_files = Library(Path(__file__).with_suffix(".c"), constants={"NOT_READ": _NOT_READ}).function(
    "read_files", "pipiip"
)


def read_files(paths: Sequence[str], buffer: np.ndarray, max_bytes: int) -> list[memoryview | None]:
    """Views of `buffer`, for as many of the first paths as fit, and at least one.

    None stands for all but an ordinary file that fits. `content_of` reads those, or says why not.
    """
    names = (ctypes.c_char_p * len(paths))(*map(_encoded, paths))
    sizes = (ctypes.c_int64 * len(paths))()
    count = _read_files(names, len(paths), buffer.ctypes.data, len(buffer), max_bytes, sizes)
    view, at = buffer.data, 0
    return [None if size == _NOT_READ else view[at : (at := at + size)] for size in sizes[:count]]


def _encoded(path: str) -> bytes:
    """C would end a name at a NUL, and so read another file."""
    try:
        return b"" if "\0" in path else os.fsencode(path)
    except UnicodeEncodeError:
        return b""
