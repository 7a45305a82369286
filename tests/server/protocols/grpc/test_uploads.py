"""Messages that are still arriving."""

import asyncio
import ctypes
import signal
from contextlib import suppress

import grpc
import pytest

from ssdserve import Security
from ssdserve.limits import MIB, Limits
from ssdserve.server.protocols.grpc.workarounds import MessageReader
from ssdserve.server.system.malloc import heap_bytes
from tests.server.protocols.grpc.uploader import DETECT, STREAM, Uploader, framed
from tests.server.rig import CPU, JPEG, refusal, request, running, wait_until

LIMITS = "--max-request-bytes", 64 * MIB, "--max-queued-bytes", 64 * MIB, "--max-queued-images", 8
ALLOWED = 512 * MIB  # the least that arriving messages are ever given
LARGE = framed(request(JPEG.ljust(48 * MIB, b"\0")).SerializeToString())
ONE = framed(request(JPEG).SerializeToString())
FOUR = framed(request(*[JPEG] * 4).SerializeToString())

needs_heap_size = pytest.mark.skipif(
    not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33"
)


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory, tiny_model):
    with running(tmp_path_factory.mktemp("uploads"), "--model", tiny_model, *CPU, *LIMITS) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """Once it has seen that the last test's uploads are gone."""
    wait_until(lambda: shared_rig.send(JPEG).exception() is None)
    return shared_rig


def stalled(uploader, message, path=DETECT):
    call = uploader.begin(path)
    uploader.send(call, memoryview(message)[:-1])
    return call


def wait_for_the_watcher(rig):
    """It looks at the heap more often than heartbeats are sent, on the same event loop."""
    for _ in range(3):
        refused = rig.metric("requests_total", code="unknown_model")
        assert refusal(rig.send(JPEG, model="absent"))[1] == "unknown_model"
        rig.wait_for("requests_total", refused + 1, code="unknown_model")


def test_stalled_uploads_shut_no_caller_out(rig):
    with Uploader(rig.address) as uploader:
        calls = [stalled(uploader, FOUR) for _ in range(6)]
        assert uploader.finish(uploader.begin(), ONE) == "ok"  # so all have been taken
        for _ in range(3):
            assert len(rig.send(*[JPEG] * 8).result().results) == 8
        assert [uploader.finish(call, FOUR[-1:]) for call in calls] == ["ok"] * 6


def test_a_call_that_fits_is_taken_after_a_larger_one_was_refused(rig):
    with rig.held():
        assert refusal(rig.send(*[JPEG] * 8))[1] == "overloaded"
        fitting = rig.send(JPEG)
        rig.wait_for("queued_images", 2)
    assert len(fitting.result().results) == 1


@needs_heap_size
def test_slow_uploads_within_the_bound_are_left_alone(rig):
    with Uploader(rig.address) as uploader:
        calls = [stalled(uploader, LARGE) for _ in range(6)]
        wait_for_the_watcher(rig)
        assert [uploader.finish(call, LARGE[-1:]) for call in calls] == ["ok"] * 6


@needs_heap_size
@pytest.mark.parametrize(
    "path",
    [
        DETECT,
        STREAM,
        "/ssdserve.v1.Detector/ListModels",
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        "/inference.GRPCInferenceService/ModelInfer",
        "/inference.GRPCInferenceService/ModelStreamInfer",
        "/inference.GRPCInferenceService/ModelMetadata",
    ],
)
def test_unfinished_messages_hold_bounded_memory(rig, path):
    (frontend,) = rig.frontends()
    with Uploader(rig.address) as uploader, Uploader(rig.address) as camera:
        idle = camera.begin(STREAM)
        calls = [stalled(uploader, LARGE, path) for _ in range(20)]
        wait_until(lambda: [*map(uploader.outcome, calls)].count(None) * len(LARGE) < ALLOWED)
        assert set(map(uploader.outcome, calls)) <= {None, "overloaded"}
        assert rig.client.detect(JPEG)[0].detections
        if "Stream" not in path:
            assert camera.finish(idle, FOUR) == "ok"
    assert rig.frontends() == [frontend]


@needs_heap_size
def test_calls_that_end_before_their_message_leave_no_memory_behind(rig):
    def heap_after_abandoning(calls):
        cancelled = rig.metric("requests_total", code="cancelled")
        for _ in range(calls // 200):
            with Uploader(rig.address) as uploader:
                for _ in range(200):
                    uploader.begin()
                assert uploader.finish(uploader.begin(), ONE) == "ok"  # so all have been taken
        rig.wait_for("requests_total", cancelled + calls, code="cancelled")
        (heap := rig.folder / "heap").write_text("")
        rig.frontends()[0].send_signal(signal.SIGUSR1)
        return int(wait_until(heap.read_text))

    before = heap_after_abandoning(1000)
    assert heap_after_abandoning(8000) - before < 8000 * 100  # an unsent status takes 288 bytes


@needs_heap_size
def test_a_message_that_arrives_after_its_read_was_cancelled_is_freed():
    reader, size = MessageReader(Limits(), lambda: 0), 16 * MIB
    written = asyncio.Queue()

    async def impatient(_, context):
        with suppress(TimeoutError):
            await asyncio.wait_for(reader.read(context), 0.01)
        await context.write(b"gave up")
        await written.get()
        await asyncio.sleep(0.05)  # if the message has not arrived by then, it leaks nothing

    async def growth():
        method = {"Read": grpc.stream_stream_rpc_method_handler(impatient)}
        handlers = [grpc.method_handlers_generic_handler("test", method)]
        server = grpc.aio.server(None, handlers, None, [("grpc.max_receive_message_length", -1)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        before = heap_bytes()
        for _ in range(8):
            async with Security().aio_channel(address) as channel:
                call = channel.stream_stream("/test/Read")()
                assert await call.read() == b"gave up"
                await call.write(bytes(size))
                written.put_nowait(None)
                assert await call.code() == grpc.StatusCode.OK
        await server.stop(None)
        return heap_bytes() - before

    assert asyncio.run(growth()) < 3 * size


@needs_heap_size
def test_a_front_end_whose_memory_cannot_be_won_back_is_replaced(rig):
    with Uploader(rig.address, deaf=True) as uploader:
        streams = [uploader.begin(STREAM) for _ in range(13)]
        for stream in streams:
            batches = len(rig.batches())
            uploader.send(stream, ONE)
            wait_until(lambda: len(rig.batches()) > batches)  # noqa: B023
        rig.wait_for("queued_images", 0)
        assert uploader.outcome(streams[-1]) is None
        for stream in streams:
            uploader.send(stream, memoryview(LARGE)[:-1])
        rig.wait_for("restarts_total", 1, process="frontend")
    assert "died: unfinished calls held over 512 MiB" in rig.log_text()
    rig.wait_for_health()
    assert rig.client.detect(JPEG)[0].detections
