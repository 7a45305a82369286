"""A process polls only while work comes at short gaps, and only with cores to spare."""

from types import SimpleNamespace

import pytest

from ssdserve.server.system import busy_poll
from ssdserve.server.system.busy_poll import GAP_SECONDS, BusyPoll


@pytest.mark.parametrize(
    ("cores", "gap", "polls"),
    [(16, GAP_SECONDS / 2, True), (16, 2 * GAP_SECONDS, False), (2, GAP_SECONDS / 2, False)],
)
def test_when_it_polls(cores, gap, polls, monkeypatch):
    now = 100.0
    monkeypatch.setattr(busy_poll, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(busy_poll, "cpu_limit", lambda: cores)
    habit = BusyPoll()
    habit.worked()
    assert not habit.polling
    now += gap
    habit.worked()
    assert habit.polling == polls
    now += 1.1 * GAP_SECONDS
    assert not habit.polling
