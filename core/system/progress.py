"""Progress on standard error: a bar on a terminal, a line every ten seconds in a log, and nothing
for a short job."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

Item = TypeVar("Item")

QUIET_SECONDS = 1.0
_LOG_SECONDS = 10.0
_BAR_SECONDS = 0.2


def with_progress(
    items: Iterable[Item],
    total: int | Callable[[], int | None] | None,
    shown: bool = True,
    unit: str = "photos",
    size: Callable[[Item], int] = lambda _: 1,
) -> Iterator[Item]:
    """A `total` that is not yet known, or only roughly, is a function."""
    shown = shown and sys.stderr is not None
    expected = total if callable(total) else lambda: total
    terminal = shown and sys.stderr.isatty()
    began, done, drawn = time.monotonic(), 0, False
    try:
        for item in items:
            if not done:  # the wait for the first says little of the rate
                due = time.monotonic() + QUIET_SECONDS
            yield item
            done += size(item)
            if shown and (now := time.monotonic()) >= due:
                due, drawn = now + (_BAR_SECONDS if terminal else _LOG_SECONDS), True
                _show(done, expected(), unit, now - began, terminal)
    finally:
        if drawn:
            with suppress(OSError):
                _show(done, expected(), unit, time.monotonic() - began, terminal)
                print(end="\n" * terminal, file=sys.stderr)


def _show(done: int, total: int | None, unit: str, seconds: float, terminal: bool) -> None:
    from rich.console import Console  # slow to load
    from rich.progress_bar import ProgressBar

    rate = done / max(seconds, 1e-6)
    line = f"{done:,} {unit}, {rate:,.0f} a second"
    if total and done:
        left = timedelta(seconds=round(max(0, total - done) / rate))
        line = f"{done / total:4.0%} of {total:,} {unit}, {rate:,.0f} a second, {left} left"
    if terminal:
        print(end="\r", file=sys.stderr)
        Console(stderr=True).print(ProgressBar(total, done, width=20), end="")
        print(f" {line}\x1b[K", end="", file=sys.stderr, flush=True)
    else:
        print(line, file=sys.stderr, flush=True)
