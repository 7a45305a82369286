"""A cache for what callers' options give rise to, whose entries differ a thousandfold in size."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class SizedCache(dict[K, V]):
    """Forgets all its entries when they outgrow `most_bytes`, so a hit is a plain look-up."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._bytes = 0

    def keep(self, key: K, value: V, size: int) -> V:
        self.grow(size)
        self[key] = value
        return value

    def grow(self, size: int) -> None:
        """Counts bytes that one of the entries has gained."""
        if self._bytes + size > self._most_bytes:
            self.clear()
            self._bytes = 0
        self._bytes += size
