import asyncio
import itertools
import threading
import time

import numpy as np
import pytest

from ssdserve import AsyncClient, DetectError, ErrorCode
from tests.client.scripted_server import echo, refuse


def test_results_keep_their_order_when_replies_do_not(start, connect):
    server = start()
    server.script = [lambda request, _: (time.sleep(0.1), echo(request))[1]]
    results = connect(server.address).stream(bytes(size) for size in range(1, 40))
    assert [result.width for result in results] == list(range(1, 40))


def test_a_slow_reader_holds_the_source_back(start, connect):
    pulled = []
    frames = (pulled.append(index) or b"x" for index in itertools.count())
    results = connect(start().address).stream(frames, max_in_flight=3)
    for taken in range(1, 6):
        next(results)
        time.sleep(0.02)
        assert len(pulled) <= taken + 3
    results.close()


def test_a_result_does_not_wait_for_the_next_frame(start, connect):
    seen = threading.Event()

    def camera():
        yield b"1"
        assert seen.wait(10)
        yield b"22"

    results = connect(start().address).stream(camera())
    assert next(results).width == 1
    seen.set()
    assert [result.width for result in results] == [2]


def test_only_the_newest_waiting_frame_is_kept(start, connect):
    server, over = start(), threading.Event()
    server.handler = lambda request, _: (over.wait(10), echo(request))[1]

    def camera():
        yield from [b"x"] * 50
        over.set()

    results = connect(server.address).stream(camera(), max_in_flight=2, drop_stale=True)
    assert [result.id for result in results] == ["0", "1", "49"]


def test_a_camera_may_reuse_its_buffer(start, connect):
    server, frame = start(), np.zeros((2, 2), np.uint8)
    list(connect(server.address).stream(frame.fill(level) or frame for level in range(20)))
    assert sorted(request.images[0].raw.data[0] for request in server.requests) == list(range(20))


def test_it_reconnects_and_loses_no_frame(start, connect):
    server = start()
    results = connect(server.address).stream(bytes(size) for size in range(1, 30))
    first = next(results)
    server.stop()
    threading.Timer(0.2, start, kwargs={"port": server.port}).start()
    assert [result.width for result in (first, *results)] == list(range(1, 30))


def test_the_servers_troubles_fail_frames_and_the_callers_the_stream(start, connect):
    server = start()
    server.script = [
        lambda _, context: refuse(context, "UNAVAILABLE", "overloaded"),
        echo,
        lambda _, context: refuse(context, "NOT_FOUND", "unknown_model"),
    ]
    results = connect(server.address, retry_seconds=0).stream([b"x"] * 9, max_in_flight=1)
    assert next(results).error.code == ErrorCode.OVERLOADED
    assert next(results).error is None
    with pytest.raises(DetectError) as caught:
        next(results)
    assert caught.value.code == ErrorCode.UNKNOWN_MODEL


def test_the_sources_exception_comes_after_its_frames(start, connect):
    def camera():
        yield b"1"
        raise OSError("unplugged")

    results = connect(start().address).stream(camera())
    assert next(results).width == 1
    with pytest.raises(OSError, match="unplugged"):
        next(results)


def test_an_asynchronous_source(start):
    async def camera():
        yield b"1"
        yield np.zeros((2, 3), np.uint8)

    async def run():
        async with AsyncClient(start().address) as client:
            return [(result.id, result.width) async for result in client.stream(camera())]

    assert asyncio.run(run()) == [("0", 1), ("1", 6)]
