"""Ticks come only while lone images follow each other, and with cores to spare."""

import select
import sys
from contextlib import closing

import pytest

from ssdserve.server.system import keep_awake
from ssdserve.server.system.keep_awake import KeepAwake


def ticks(awake, seconds):
    return bool(select.select([awake.timer], [], [], seconds)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs timerfd")
def test_ticks_begin_with_the_second_image_and_end_after_the_last(monkeypatch):
    monkeypatch.setattr(keep_awake, "has_cores_to_spare", lambda: True)
    clock = [100.0]
    monkeypatch.setattr(keep_awake.time, "monotonic", lambda: clock[0])
    with closing(KeepAwake()) as awake:
        for _ in range(3):  # a camera's frames
            awake.answered()
            clock[0] += 0.03
        assert not ticks(awake, 0.01)
        awake.answered()
        awake.answered()
        for _ in range(3):
            assert ticks(awake, 10)
            awake.tick()
        clock[0] += 0.03
        awake.tick()
        assert not ticks(awake, 0.01)


def test_a_small_machine_has_no_timer(monkeypatch):
    monkeypatch.setattr(keep_awake, "has_cores_to_spare", lambda: False)
    with closing(KeepAwake()) as awake:
        awake.answered()
        awake.answered()
        assert awake.timer is None
