"""Finds the highest Poisson rate that keeps p99 under a bound."""

from collections.abc import Callable
from dataclasses import replace

from ssdserve.scripts.loadtest.measurement import Measurement
from ssdserve.scripts.loadtest.plan import Load

_PRECISION = 0.05
_CONFIRMATIONS = 4
_FEWEST_REQUESTS = 5  # expected in a step; with fewer, it shows nothing


def highest_rate(
    run: Callable[[Load], Measurement], load: Load, p99_ms: float
) -> Measurement | None:
    """The confirming run at that rate, or None if no rate meets the bound.

    `load` is run first as it stands, and its throughput is the first guess.
    """

    def attempt(rate: float) -> Measurement | None:
        measured = run(replace(load, rate=rate))
        return measured if measured.meets(p99_ms) else None

    lowest = _FEWEST_REQUESTS * load.batch / load.seconds
    passed, failed = 0.0, max(run(load).images_per_second, lowest)
    while attempt(failed):
        passed, failed = failed, failed * 2
    while failed > passed * (1 + _PRECISION):
        rate = (passed + failed) / 2
        if rate < lowest:
            break
        passed, failed = (rate, failed) if attempt(rate) else (passed, rate)
    # A search ends on a rate that passed once, perhaps by luck.
    for failures in range(_CONFIRMATIONS if passed else 0):
        if confirmed := attempt(passed):
            return confirmed
        passed *= 1 - _PRECISION * 2**failures
    return None
