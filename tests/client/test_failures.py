"""Retries, deadlines and balancing."""

import threading

import grpc
import pytest

from ssdserve import DetectError, ErrorCode
from ssdserve.client import retries
from tests.client.scripted_server import echo, refuse


def busy(request, context):
    refuse(context, "UNAVAILABLE", "overloaded")


def failing_second(code):
    def handler(request, context):
        reply = echo(request)
        reply.results[-1].error.code = code
        return reply

    return handler


def test_a_refused_request_is_sent_again_however_large(start, connect):
    server = start()
    server.script = [busy] * 3
    assert connect(server.address).detect(bytes(6_000_000))[0].width == 6_000_000
    assert len(server.requests) == 4


def test_retries_end(start, connect):
    server = start()
    server.handler = busy
    for client, timeout in [
        (connect(server.address, retry_seconds=0.1), None),
        (connect(server.address, retry_seconds=1e6), 0.3),
    ]:
        with pytest.raises(DetectError) as caught:
            client.detect(b"x", timeout=timeout)
        assert caught.value.code in (ErrorCode.OVERLOADED, ErrorCode.DEADLINE_EXCEEDED)


def test_a_bad_request_is_sent_once(start, connect):
    server = start()
    server.handler = lambda _, context: refuse(context, "NOT_FOUND", "unknown_model", "try tiny")
    with pytest.raises(DetectError, match="try tiny") as caught:
        connect(server.address).detect(b"x")
    assert (caught.value.code, len(server.requests)) == (ErrorCode.UNKNOWN_MODEL, 1)


def test_a_proxys_internal_error_is_retried_and_the_servers_own_is_not(start, connect):
    server = start()
    server.script = [
        lambda _, context: context.abort(grpc.StatusCode.INTERNAL, "the upstream died"),
        lambda _, context: refuse(context, "INTERNAL", "internal"),
    ]
    with pytest.raises(DetectError) as caught:
        connect(server.address).detect(b"x")
    assert (caught.value.code, len(server.requests)) == (ErrorCode.INTERNAL, 2)


def test_a_call_that_grpc_turns_away_is_overload_and_no_lost_connection(start, connect):
    server = start()
    server.handler = lambda _, context: context.abort(grpc.StatusCode.CANCELLED, "CANCELLED")
    with pytest.raises(DetectError, match="too busy") as caught:
        connect(server.address, retry_seconds=0).detect(b"x")
    assert caught.value.code == ErrorCode.OVERLOADED
    server.script, server.handler = [server.handler], echo
    assert connect(server.address).detect(b"x")[0].width == 1
    assert not server.script


def test_only_the_images_that_failed_are_sent_again(start, connect):
    server = start()
    server.script = [failing_second("unavailable")]
    assert [result.width for result in connect(server.address).detect([b"1", b"22"])] == [1, 2]
    assert [len(request.images) for request in server.requests] == [2, 1]


def test_an_image_that_never_fits_in_memory_fails_alone(start, connect):
    server = start()
    server.handler = failing_second("out_of_memory")
    good, bad = connect(server.address).detect([b"1", b"22"])
    assert (good.error, bad.error.code) == (None, ErrorCode.OUT_OF_MEMORY)
    assert len(server.requests) == 1 + retries.OUT_OF_MEMORY_RETRIES


def test_a_silent_server_meets_the_deadline(start, connect):
    server, release = start(), threading.Event()
    server.handler = lambda request, _: (release.wait(60), echo(request))[1]
    with pytest.raises(DetectError) as caught:
        connect(server.address).detect(b"x", timeout=0.2)
    release.set()
    assert caught.value.code == ErrorCode.DEADLINE_EXCEEDED


@pytest.mark.timeout(60)
def test_an_address_that_never_answered_is_not_waited_for(start, connect, monkeypatch):
    monkeypatch.setattr(retries, "RECONNECT_SECONDS", 1e6)
    server = start()
    server.stop()
    with pytest.raises(DetectError, match=f"{server.address}.*refused") as caught:
        connect(server.address, retry_seconds=1e6).detect(b"x")
    assert caught.value.code == ErrorCode.UNAVAILABLE


def test_a_restart_is_outwaited(start, connect):
    server = start()
    client = connect(server.address)
    client.list_models()
    server.stop()
    threading.Timer(0.5, start, kwargs={"port": server.port}).start()
    assert client.detect(b"123")[0].width == 3


@pytest.mark.parametrize("spelling", ["list", "one name"])
def test_replicas_share_the_load_and_losing_one_loses_nothing(start, connect, spelling):
    servers = [start(max_request_images=1) for _ in range(3)]
    addresses = [server.address for server in servers]
    # gRPC treats this target as it does a DNS name with three records.
    client = connect(addresses if spelling == "list" else f"ipv4:{','.join(addresses)}")
    images = [bytes(size) for size in range(1, 241)]
    while not all(len(server.requests) > 20 for server in servers):  # one may connect late
        client.detect(images)

    def die(request, context):
        threading.Thread(target=servers[0].stop).start()
        cancelled = threading.Event()
        context.add_callback(cancelled.set) and cancelled.wait(60)
        return echo(request)

    servers[0].script = [die]
    assert [result.width for result in client.detect(images)] == list(range(1, 241))
    assert not servers[0].script


def test_a_dead_first_address_is_passed_over(start, connect):
    dead, live = start(), start()
    dead.stop()
    client = connect(f"{dead.address},{live.address}", retry_seconds=0)
    assert client.detect(b"12")[0].width == 2
