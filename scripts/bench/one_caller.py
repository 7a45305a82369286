"""The rate that one thread of a user's own program gets, with every result checked."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.results import Result
from ssdserve.scripts.bench.rows import Setup
from ssdserve.scripts.bench.workloads import OPTIONS

Method = Callable[..., Iterable[Result]]  # a `detect`, `detect_iter` or `stream`


def large_call(setup: Setup) -> int:
    """The images in a call whose start and end cost little."""
    return 4096 if setup.on_gpu else 2 * len(setup.standard)


def files_of(photos: Iterable[Path]) -> list[bytes]:
    return [path.read_bytes() for path in photos]


def read_boxes(results: Iterable[Result]) -> list[Any]:
    return [result.boxes for result in results]


def read_detections(results: Iterable[Result]) -> list[Any]:
    return [result.detections for result in results]


@dataclass
class Calls:
    """Calls of `count` images each, which take the sources in turn."""

    method: Method
    sources: Sequence[Any]
    count: int
    options: dict[str, Any] = field(default_factory=dict)
    read: Callable[[Iterable[Result]], list[Any]] = read_boxes
    exact: bool = True  # an image gets the same bits in any batch, as it does not in ONNX Runtime

    def median_seconds(self, seconds: float) -> float:
        """Of a call and the reading of its results, which if `exact` must be each image's first."""
        options = OPTIONS | self.options
        known = self.read(self.method(list(self.sources), **options))
        turns, times = itertools.cycle(range(len(known))), list[float]()
        while len(times) < 2 or sum(times[1:]) < seconds:
            indexes = list(itertools.islice(turns, self.count))
            images = [self.sources[index] for index in indexes]
            started = time.perf_counter()
            found = self.read(self.method(images, **options))
            times.append(time.perf_counter() - started)
            if self.exact:
                _check(found, [known[index] for index in indexes])
            del found
            if times[0] > 4 * seconds:  # so slow that warming up made no difference
                return times[0]
        return statistics.median(times[1:])

    def rate(self, seconds: float) -> float:
        return self.count / self.median_seconds(seconds)


def rate_of(method: Method, photos: Sequence[Path], seconds: float, count: int) -> float:
    """Bytes in and arrays out."""
    return Calls(method, files_of(photos), count).rate(seconds)


def _check(found: list[Any], expected: list[Any]) -> None:
    same = list(map(len, found)) == list(map(len, expected))
    if same and isinstance(found[0], np.ndarray):
        same = np.array_equal(np.concatenate(found), np.concatenate(expected))
    elif same:
        same = found == expected
    if not same:
        raise SetupError("an image's boxes changed from one call to the next")
