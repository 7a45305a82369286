import asyncio
import itertools
import threading
import time

import grpc
import numpy as np
import pytest

from ssdserve import AsyncClient, Client, DetectError, ErrorCode
from ssdserve.calls import steps
from ssdserve.calls.transport import deadline_of
from ssdserve.client import streams
from tests.client.scripted_server import echo, refuse
from tests.server.rig import wait_until


def test_results_keep_their_order_when_replies_do_not(start, connect):
    server = start()

    def overtaken(request, _):
        wait_until(lambda: len(server.requests) > 1)
        return echo(request)

    server.script = [overtaken]
    results = connect(server.address).stream(bytes(size) for size in range(1, 40))
    assert [result.width for result in results] == list(range(1, 40))


def test_a_slow_reader_holds_the_source_back(start, connect):
    pulled = []
    frames = (pulled.append(index) or b"x" for index in itertools.count())
    results = connect(start().address).stream(frames, max_in_flight=3)
    for taken in range(1, 6):
        next(results)
        wait_until(lambda: len(pulled) >= taken + 3)  # noqa: B023
        assert len(pulled) == taken + 3
    results.close()


def test_a_result_does_not_wait_for_the_next_frame(start, connect):
    seen = threading.Event()

    def camera():
        yield b"1"
        assert seen.wait(60)
        yield b"22"

    results = connect(start().address).stream(camera())
    assert next(results).width == 1
    seen.set()
    assert [result.width for result in results] == [2]


def test_only_the_newest_waiting_frame_is_kept(start, connect):
    server, over = start(), threading.Event()
    server.handler = lambda request, _: (over.wait(60), echo(request))[1]

    def camera():
        yield from [b"x"] * 50
        over.set()

    results = connect(server.address).stream(camera(), max_in_flight=2, drop_stale=True)
    assert [result.id for result in results] == ["0", "1", "49"]


def test_by_default_a_live_frame_queues_behind_no_other(start, connect):
    server, over = start(), threading.Event()
    server.handler = lambda request, _: (over.wait(60), echo(request))[1]

    def camera():
        yield from [b"x"] * 50
        over.set()

    results = connect(server.address).stream(camera(), drop_stale=True)
    assert [result.id for result in results] == ["0", "49"]


def test_a_closed_stream_sends_nothing_more(start, connect):
    server = start()
    server.script = [echo]
    server.handler = lambda _, context: refuse(context, "UNAVAILABLE", "overloaded")
    results = connect(server.address).stream(itertools.repeat(b"x"), max_in_flight=1)
    next(results)
    wait_until(lambda: len(server.requests) >= 3)  # the second frame is being repeated
    results.close()
    sent = len(server.requests)
    time.sleep(0.3)
    assert len(server.requests) <= sent + 1  # one may have been on its way


def test_frames_that_have_to_wait_share_a_message(start):
    server, pulled = start(), threading.Event()
    server.handler = lambda request, _: (pulled.wait(60), echo(request))[1]

    def camera():
        yield from (bytes(size) for size in range(1, 53))
        pulled.set()

    with Client(server.address) as client:
        results = client.stream(camera(), max_in_flight=64)
        assert [result.width for result in results] == list(range(1, 53))
    assert 1 <= server.streams <= 4
    assert sorted(len(request.images) for request in server.requests) == [1] * 4 + [16] * 3


def test_one_frame_at_a_time_stays_on_one_stream_until_it_is_renewed(start, monkeypatch):
    servers = start(), start()
    with Client([server.address for server in servers]) as client:
        results = client.stream(itertools.repeat(b"x"), max_in_flight=1)
        assert not any(result.error for result in itertools.islice(results, 20))
        assert sorted(server.streams for server in servers) == [0, 1]
        monkeypatch.setattr(streams, "RENEW_SECONDS", 0)
        assert not any(result.error for result in itertools.islice(results, 20))
        assert min(server.streams for server in servers) > 5


def test_where_streams_do_not_pass_calls_take_their_place(start, monkeypatch):
    def unimplemented(self, requests, context):
        self.streams += 1
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "")

    monkeypatch.setattr("tests.client.scripted_server.ScriptedServer.DetectStream", unimplemented)
    monkeypatch.setattr(streams, "_FIRST_PAUSE", 1e6)
    server = start()
    with Client(server.address, retry_seconds=0) as client:
        results = client.stream((bytes(size) for size in range(1, 200)), max_in_flight=1)
        assert [result.width for result in results] == list(range(1, 200))
    assert server.streams == 1


def test_a_frame_that_takes_too_long_fails_alone(start, connect, monkeypatch):
    server, release = start(), threading.Event()
    server.handler = lambda request, _: (
        request.images[0].encoded == b"slow" and release.wait(60),
        echo(request),
    )[1]
    shares = iter([1, 0.001, 1])  # so that a stalled machine cannot fail the other two
    monkeypatch.setattr(steps, "deadline_of", lambda timeout: deadline_of(timeout * next(shares)))
    client = connect(server.address)
    results = list(client.stream([b"1", b"slow", b"333"], timeout=200, max_in_flight=1))
    release.set()
    assert [r.error and r.error.code for r in results] == [None, "deadline_exceeded", None]


def test_a_camera_may_reuse_its_buffer(start, connect):
    server, frame = start(), np.zeros((2, 2), np.uint8)
    list(connect(server.address).stream(frame.fill(level) or frame for level in range(20)))
    levels = [image.raw.data[0] for request in server.requests for image in request.images]
    assert sorted(levels) == list(range(20))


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
