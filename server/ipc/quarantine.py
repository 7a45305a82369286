"""Finds and refuses an image that kills the worker again and again.

Every image in a dying worker's hands becomes a suspect, and a suspect runs alone. If it then
succeeds it is cleared; if the worker dies under it twice more, it is refused.
"""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from ssdserve.errors import DetectError, ErrorCode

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

    def is_suspect(self, payload: np.ndarray) -> bool:
        if len(payload) not in self._sizes or _middle(payload) not in self._middles:
            return False
        strikes = self.strikes.get(_fingerprint(payload), 0)
        if strikes >= _REFUSED_AT:
            message = f"the worker died {strikes} times on this image, so it is refused"
            raise DetectError(ErrorCode.QUARANTINED, message)
        return strikes > 0

    def accuse(self, payloads: Iterable[np.ndarray], ran_alone: bool) -> None:
        known = {key: self.strikes.get(key, 0) for key in map(_fingerprint, payloads)}
        self._change({key: n + 1 if ran_alone else max(n, 1) for key, n in known.items()})

    def clear(self, payload: np.ndarray) -> None:
        self._change({_fingerprint(payload): 0})

    def learn(self, changes: Strikes) -> None:
        kept = [
            (key, strikes) for key, strikes in (self.strikes | dict(changes)).items() if strikes
        ]
        kept.sort(key=lambda entry: entry[1])  # mere suspects are forgotten first, oldest first
        self.strikes = dict(kept[-_MOST_REMEMBERED:])
        self._sizes = {size for size, _, _ in self.strikes}
        self._middles = {middle for _, middle, _ in self.strikes}

    def _change(self, changes: Strikes) -> None:
        self.learn(changes)
        self._publish(changes)


def _fingerprint(payload: np.ndarray) -> Fingerprint:
    return len(payload), _middle(payload), xxh3_128_intdigest(payload.data)


def _middle(payload: np.ndarray) -> int:
    return xxh3_64_intdigest(payload[len(payload) // 2 :][:_MIDDLE_BYTES].data)
