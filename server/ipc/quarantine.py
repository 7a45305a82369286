"""Finds and refuses an image that kills a worker again and again.

Every image that a dying worker had started becomes a suspect, and a suspect runs alone. If it then
succeeds it is cleared; after two more deaths it is refused.
"""

from collections.abc import Callable, Iterable, Mapping

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from ssdserve.errors import DetectError, ErrorCode

Payload = bytes | memoryview
Fingerprint = tuple[int, int, int]  # a payload's size, the hash of its middle, and of all of it
Strikes = Mapping[Fingerprint, int]  # 0 clears

_REFUSED_AT = 3
_MOST_REMEMBERED = 4096
_MIDDLE_BYTES = 4096


class Quarantine:
    def __init__(self, publish: Callable[[Strikes], None] = lambda changes: None) -> None:
        """`publish` tells the other front ends, which `learn`."""
        self.strikes: dict[Fingerprint, int] = {}
        self._sizes: set[int] = set()  # so that an ordinary image is never hashed
        self._middles: set[int] = set()  # nor a camera's raw frames, which have one size
        self._publish = publish

    def is_suspect(self, payload: Payload) -> bool:
        if len(payload) not in self._sizes or _middle(payload) not in self._middles:
            return False
        strikes = self.strikes.get(_fingerprint(payload), 0)
        if strikes >= _REFUSED_AT:
            message = f"a process died {strikes} times on this image, so it is refused"
            raise DetectError(ErrorCode.QUARANTINED, message)
        return strikes > 0

    def accuse(self, payloads: Iterable[Payload], ran_alone: bool) -> None:
        known = {key: self.strikes.get(key, 0) for key in map(_fingerprint, payloads)}
        self.learn(changes := {key: n + 1 if ran_alone else max(n, 1) for key, n in known.items()})
        self._publish(changes)

    def clear(self, payload: Payload) -> None:
        self.learn(changes := {_fingerprint(payload): 0})
        self._publish(changes)

    def learn(self, changes: Strikes) -> None:
        kept = [
            (key, strikes) for key, strikes in (self.strikes | dict(changes)).items() if strikes
        ]
        kept.sort(key=lambda entry: entry[1])  # mere suspects are forgotten first, oldest first
        self.strikes = dict(kept[-_MOST_REMEMBERED:])
        self._sizes = {size for size, _, _ in self.strikes}
        self._middles = {middle for _, middle, _ in self.strikes}


def _fingerprint(payload: Payload) -> Fingerprint:
    return len(payload), _middle(payload), xxh3_128_intdigest(payload)


def _middle(payload: Payload) -> int:
    return xxh3_64_intdigest(payload[len(payload) // 2 :][:_MIDDLE_BYTES])
