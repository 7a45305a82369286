"""The rate that one thread of a user's own program gets, with every result checked."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.results import Result
from ssdserve.scripts.bench.workloads import OPTIONS

Method = Callable[..., Iterable[Result]]  # a `detect`, `detect_iter` or `stream`

IMAGES_A_CALL = 4096


def rate_of(method: Method, photos: Sequence[Path], seconds: float) -> float:
    """Bytes in and arrays out. Each image's boxes must be those that it got at first."""
    files = [path.read_bytes() for path in photos]
    known = [result.boxes for result in method(files, **OPTIONS)]
    images = list(itertools.islice(itertools.cycle(files), IMAGES_A_CALL))
    list(method(images[: IMAGES_A_CALL // 4], **OPTIONS))
    count, spent = 0, 0.0
    while spent < seconds:
        started = time.monotonic()
        boxes = [result.boxes for result in method(images, **OPTIONS)]
        spent += time.monotonic() - started
        count += len(boxes)
        expected = list(itertools.islice(itertools.cycle(known), len(boxes)))
        if not np.array_equal(np.concatenate(boxes), np.concatenate(expected)):
            raise SetupError("an image's boxes changed from one call to the next")
    return count / spent
