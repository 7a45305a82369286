"""Copies spans of bytes into memory that the GPU reads next, on as many threads as pay.

`spans` is an array of SPAN. `offsets` is an array of 64-bit integers that says where in the target
each span goes, in rising order, and then where the last one's room ends.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ssdserve.native.library import Library
from ssdserve.native.spans import SPAN
from ssdserve.system.cpu_limit import cpu_limit

BYTES_A_HELPER = 1_000_000  # less is copied before a thread has started
_MOST_HELPERS = min(cpu_limit() * 3 // 4, 11)  # more are limited by the memory's speed
_BRIEF_BYTES = 1 << 20

_LIBRARY = Library(Path(__file__).with_suffix(".c"), [SPAN])
_copy_briefly = _LIBRARY.function("copy_spans", "bbipi", brief=True)
_copy = _LIBRARY.function("copy_spans", "bbipi")
_start = _LIBRARY.function("start_copy", "bbipi", brief=True)
_through = _LIBRARY.function("copy_through", "pi")
_finish = _LIBRARY.function("finish_copy", "p")


def copy_spans(spans: Any, offsets: Any, target: int, bytes_a_helper: int = BYTES_A_HELPER) -> None:
    size = int(offsets[-1])
    copy, helpers = _copy_briefly if size < _BRIEF_BYTES else _copy, size // bytes_a_helper
    if not copy(spans, offsets, len(offsets) - 1, target, min(helpers, _MOST_HELPERS)):
        raise MemoryError


@contextmanager
def copying(spans: Any, offsets: Any, target: int) -> Iterator[Callable[[int], object]]:
    """The same while the caller goes on. Gives a function that waits for that many bytes."""
    helpers = min(int(offsets[-1]) // BYTES_A_HELPER, _MOST_HELPERS)
    if not (copy := _start(spans, offsets, len(offsets) - 1, target, helpers)):
        raise MemoryError
    try:
        yield partial(_through, copy)
    finally:
        _finish(copy)
