"""Counts the calls that are still arriving against the queue.

gRPC tells nothing of a message until it is whole. Were all that arrive let in, they would share
the bandwidth, finish together, and be refused only after the cost of reading them. So each is
taken to be like the last ones on its connection.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ssdserve.server.frontend.service import Service

_MOST_PEERS = 4096
_MOST_SHARES = 16  # of the queue, however many connections are sending

Size = tuple[int, int]  # images and bytes
_UNKNOWN = 0, 0


@dataclass(slots=True)
class _Arriving:
    calls: int = 0
    images: int = 0
    size: int = 0

    def add(self, sign: int, images: int, size: int) -> None:
        self.calls += sign
        self.images += sign * images
        self.size += sign * size


class Arrivals:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._last_two: dict[str, tuple[Size, Size]] = {}
        self._all = _Arriving()
        self._by_peer: dict[str, _Arriving] = {}

    @contextmanager
    def admitted(self, peer: str) -> Iterator[None]:
        """Raises OVERLOADED. A guess never refuses a connection's only call, nor those within its
        share of the queue, so uploads that are slow or stalled shut no one else out."""
        images, size = map(min, *self._last_two.get(peer, (_UNKNOWN, _UNKNOWN)))
        own = self._by_peer.get(peer)
        if own is None:
            own = self._by_peer[peer] = _Arriving()
        elif self._over_share(own.images + images, own.size + size):
            self._service.check_room_for(self._all.images + images, self._all.size + size)
        own.add(1, images, size)
        self._all.add(1, images, size)
        try:
            yield
        finally:
            own.add(-1, images, size)
            self._all.add(-1, images, size)
            if not own.calls:
                del self._by_peer[peer]

    def learn(self, peer: str, images: int, size: int) -> None:
        _, last = self._last_two.pop(peer, (_UNKNOWN, _UNKNOWN))
        self._last_two[peer] = last, (images, size)
        if len(self._last_two) > _MOST_PEERS:
            del self._last_two[next(iter(self._last_two))]

    def _over_share(self, images: int, size: int) -> bool:
        shares, limits = min(len(self._by_peer), _MOST_SHARES), self._service.limits
        return images * shares > limits.max_queued_images or size * shares > limits.max_queued_bytes
