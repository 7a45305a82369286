"""Shares out one fixed stretch of memory."""

from bisect import bisect


class FreeList:
    """First fit, so pieces may be freed in any order and the low, cache-warm end is reused."""

    def __init__(self, size: int) -> None:
        self._free = [(0, size)]  # (start, end), sorted, never adjacent

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        return None

    def largest(self) -> int:
        return max([end - start for start, end in self._free], default=0)

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        first = last = bisect(self._free, (start, end))
        if first > 0 and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == end:
            end = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, end)]


def aligned(size: int, alignment: int = 64) -> int:
    return -(-size // alignment) * alignment
