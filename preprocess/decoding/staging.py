"""Copies files into pinned memory on several threads: one cannot keep up with the GPU."""

from pathlib import Path
from typing import Self

import numpy as np

from ssdserve.native.library import Library, output
from ssdserve.native.spans import SPAN
from ssdserve.preprocess.decoding.files import CORES

_MOST_HELPERS = min(CORES - 1, 7)
_BYTES_A_HELPER = 1 << 20  # less is copied before a thread has started
_STATE_BYTES = 128
_LIBRARY = Library(Path(__file__).with_suffix(".c"), [SPAN], {"STATE_BYTES": _STATE_BYTES})
_start = _LIBRARY.function("start_copying", "pppiii", brief=True)
_copy_through = _LIBRARY.function("copy_through", "pi")
_stop = _LIBRARY.function("stop_copying", "p")


class Staging:
    """File i goes to `edges[i]`, a multiple of 16, and has at least 16 bytes after it."""

    def __init__(self, spans: np.ndarray) -> None:
        import cupy  # which the build, where this module is loaded too, does not have

        self._spans = spans.tobytes()
        self.edges = np.zeros(len(spans) + 1, np.uint64)
        self.edges[1:] = ((spans["size"] + 31) & ~15).cumsum()
        self._pinned = cupy.cuda.alloc_pinned_memory(int(self.edges[-1]))
        self._memory, self._state = output(_STATE_BYTES + len(spans))

    def __enter__(self) -> Self:
        helpers = min(_MOST_HELPERS, int(self.edges[-1]) // _BYTES_A_HELPER)
        edges, count = self.edges.ctypes.data, len(self.edges) - 1
        _start(self._state, self._spans, edges, self._pinned.ptr, count, helpers)
        return self

    def __exit__(self, *_: object) -> None:
        _stop(self._state)

    def through(self, end: int) -> int:
        """The memory's address, once the files before `end` are there."""
        _copy_through(self._state, end)
        return int(self._pinned.ptr)
