"""A loop is kept awake only while it waits, for a bounded time, and with cores to spare."""

import asyncio

import pytest

from ssdserve.server.system import busy_poll


@pytest.mark.parametrize(
    ("allowed", "looks", "seconds", "expected"), [(1, 5, 60, 5), (1, 5, 0, 1), (0, 5, 60, 0)]
)
def test_when_it_polls(allowed, looks, seconds, expected, monkeypatch):
    monkeypatch.setattr(busy_poll, "may_poll", lambda: allowed)
    asked = []

    def waiting():
        asked.append(None)
        return len(asked) < looks

    async def run():
        busy_poll.keep_awake(asyncio.get_running_loop(), waiting, seconds)
        for _ in range(20):
            await asyncio.sleep(0)

    asyncio.run(run())
    assert len(asked) == expected
