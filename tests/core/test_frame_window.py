import itertools
import random
import time
from types import SimpleNamespace

import pytest

from ssdserve import DetectError
from ssdserve.calls import frame_window
from ssdserve.calls.frame_window import Window, stream_results


@pytest.mark.parametrize("size", [None, 1, 3, 4, 9, 64])
def test_every_frame_is_answered_once_and_in_order(size):
    chance, flying, most = random.Random(size), [], 0

    def collect(group):
        nonlocal most
        time.sleep(chance.choice((0, 0, 0.001)))
        most = max(most, len(flying))
        del flying[: len(group)]
        return group

    def submit(group):
        flying.extend(group)
        return group

    assert list(stream_results(range(300), submit, collect, size, False)) == list(range(300))
    assert most <= (size or 64)


def test_the_window_grows_while_results_are_quick_and_shrinks_when_they_are_not(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(frame_window, "time", clock)
    window = Window(None, False, list)

    def groups_after(seconds_a_ticket):
        for _ in range(100):
            while window.wants_frame():
                window.offer(0)
            groups = [len(ticket) for ticket in window.tickets]
            clock.now += seconds_a_ticket
            window.advance()
        return groups

    assert groups_after(0.1) == [1, 1, 1, 1]
    quick = groups_after(0.001)
    assert 48 < sum(quick) <= 64 and len(quick) <= 6
    assert groups_after(0.1) == [1, 1, 1, 1]


def test_by_default_a_live_frame_queues_behind_no_other():
    window = Window(None, True, list)
    for frame in range(10):
        window.offer(frame)
    assert list(window.tickets) == [[0]]
    window.advance()
    assert list(window.tickets) == [[9]]


def test_closing_cancels_what_is_left():
    submitted, cancelled = [], []

    def submit(group):
        submitted.append(group)
        return group

    results = stream_results(itertools.count(), submit, list, 3, False, cancelled.append)
    assert next(results) == 0
    while len(submitted) < 4:
        time.sleep(0.001)
    results.close()
    assert cancelled == [[1], [2], [3]]


def test_a_window_of_nothing_is_refused():
    with pytest.raises(DetectError, match="at least 1"):
        next(stream_results([1], list, list, 0, False))
