"""How long to wait before trying again."""

import random
from collections.abc import Iterator


def pauses(first: float, longest: float) -> Iterator[float]:
    """Seconds that double from `first` to `longest`, without end.

    Each is cut by up to half at random, so that callers who failed together come back apart.
    """
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, longest)
