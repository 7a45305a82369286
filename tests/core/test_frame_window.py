import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from ssdserve import DetectError
from ssdserve.calls import frame_window
from ssdserve.calls.frame_window import FrameWindow


class Detections:
    """Keeps each group that it is given, until a test answers it."""

    def __init__(self, size):
        self.pending = []
        self.window = FrameWindow(self.submit, size)
        self.steps = self.window.steps()

    def submit(self, frames):
        self.pending.append((frames, Future()))
        return self.pending[-1][1]

    @property
    def groups(self):
        return [frames for frames, _ in self.pending]

    def take(self):
        self.pending.pop(0)[1].set_result(None)
        return next(self.steps).frames


@pytest.mark.parametrize("size", [None, 1, 3, 4, 9, 64])
def test_every_frame_is_answered_once_and_in_order(size):
    chance, detections, taken, room = random.Random(size), Detections(size), [], None
    for frame in range(300):
        while (room and not room.done()) or (detections.pending and chance.random() < 0.3):
            taken += detections.take()
        room = detections.window.put(frame)
        assert frame - len(taken) < (size or 64)
    detections.window.end()
    while detections.pending:
        taken += detections.take()
    assert (taken, list(detections.steps)) == (list(range(300)), [])


def test_the_window_grows_while_results_are_quick_and_shrinks_when_they_are_not(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(frame_window, "time", clock)
    detections = Detections(None)

    def sizes_after(seconds_a_group):
        for _ in range(100):
            while not detections.window._full():
                detections.window.put(0)
            sizes = list(map(len, detections.groups))
            clock.now += seconds_a_group
            detections.take()
        return sizes

    assert sizes_after(0.1) == [1, 1, 1, 1]
    quick = sizes_after(0.001)
    assert 48 < sum(quick) <= 64 and len(quick) <= 6
    assert sizes_after(0.1) == [1, 1, 1, 1]


def test_only_each_live_sources_newest_frame_waits():
    detections = Detections(1)
    dropped = [detections.window.replace(frame, source=frame % 2) for frame in range(6)]
    assert (detections.groups, dropped) == ([[0]], [False] * 3 + [True] * 3)
    detections.take()
    assert detections.groups == [[5, 4]]


def test_the_consumer_is_woken_by_a_frame_and_by_the_end():
    detections = Detections(2)
    news = next(detections.steps)
    assert not news.done()
    detections.window.put(0)
    assert news.done() and detections.take() == [0]
    news = next(detections.steps)
    detections.window.end(OSError("unplugged"))
    assert news.done()
    with pytest.raises(OSError, match="unplugged"):
        next(detections.steps)


def test_closing_cancels_what_is_left_and_frees_the_source():
    detections = Detections(3)
    rooms = [detections.window.put(frame) for frame in range(3)]
    next(detections.steps)
    detections.steps.close()
    assert [future.cancelled() for _, future in detections.pending] == [True] * 3
    assert rooms[:2] == [None, None] and rooms[2].done()


def test_a_window_of_nothing_is_refused():
    with pytest.raises(DetectError, match="at least 1"):
        FrameWindow(list, 0)
