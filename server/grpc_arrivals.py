"""Counts the calls that are still arriving against the queue.

gRPC tells nothing of a message until it is whole. Were all that arrive let in, they would share
the bandwidth, finish together, and be refused only after the cost of reading them. So each is
taken to be like the last ones on its connection.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ssdserve.server.service import Service

_MOST_PEERS = 4096

Size = tuple[int, int]  # images and bytes
_UNKNOWN = 0, 0


class Arrivals:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._last_two: dict[str, tuple[Size, Size]] = {}
        self._calls = Counter[str]()
        self._images = self._bytes = 0

    @contextmanager
    def admitted(self, peer: str) -> Iterator[None]:
        """Raises OVERLOADED. A connection's only call is never judged by a guess, so uploads that
        are slow or stalled shut no one else out."""
        images, size = map(min, *self._last_two.get(peer, (_UNKNOWN, _UNKNOWN)))
        if peer in self._calls:
            self._service.check_room_for(self._images + images, self._bytes + size)
        self._calls[peer] += 1
        self._images += images
        self._bytes += size
        try:
            yield
        finally:
            self._images -= images
            self._bytes -= size
            self._calls[peer] -= 1
            if not self._calls[peer]:
                del self._calls[peer]

    def learn(self, peer: str, images: int, size: int) -> None:
        _, last = self._last_two.pop(peer, (_UNKNOWN, _UNKNOWN))
        self._last_two[peer] = last, (images, size)
        if len(self._last_two) > _MOST_PEERS:
            del self._last_two[next(iter(self._last_two))]
