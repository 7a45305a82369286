"""Who goes when: batches, fairness, deadlines and cancellation."""

import threading
import time

import grpc
import pytest

from ssdserve import Client
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from tests.server.boxes import EVERY_BOX, assert_same, rows, wire_rows
from tests.server.rig import JPEG, PATIENCE, refusal, request, tagged, wait_until
from tests.support import image_files as files

WIRE_OPTIONS = {"options": EVERY_BOX}


@pytest.mark.kernels
def test_callers_share_a_batch_and_each_gets_its_own_answer(gpu):
    pictures = [files.picture(64 + 8 * seed, 64, seed) for seed in range(12)]
    contents = [files.saved(p, progressive=i % 4 == 0) for i, p in enumerate(pictures)]
    alone = [gpu.client.detect(data, **EVERY_BOX)[0] for data in contents]
    with gpu.held():
        calls = [gpu.send(data, **WIRE_OPTIONS) for data in contents]
        gpu.wait_for("queued_images", 13)
    for call, expected in zip(calls, alone, strict=True):
        assert_same(wire_rows(call.result().results[0]), rows(expected.detections))
    assert max(len(tags) for _, tags in gpu.batches()) >= 9


def test_many_callers_never_get_each_others_answers(server):
    contents = [files.saved(files.picture(seed=seed)) for seed in range(6)]
    alone = [rows(server.client.detect(data, **EVERY_BOX)[0].detections) for data in contents]
    answers = [[] for _ in contents]

    def call(index):
        with Client(server.address) as client:
            for count in range(1, 5):
                answers[index] += client.detect([contents[index]] * count, **EVERY_BOX)

    threads = [threading.Thread(target=call, args=(index,)) for index in range(len(contents))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for results, expected in zip(answers, alone, strict=True):
        assert len(results) == 10
        for result in results:
            assert_same(rows(result.detections), expected)


def test_a_busy_model_does_not_starve_another(server):
    with server.held():
        calls = [server.send(tagged("busy")) for _ in range(150)]
        server.wait_for("queued_images", 151)
        calls.append(server.send(tagged("quiet"), model="boxed"))
        server.wait_for("queued_images", 152)
    assert [call.result().model for call in calls] == ["tiny"] * 150 + ["boxed"]
    assert next(i for i, (_, tags) in enumerate(server.batches()) if "quiet" in tags) <= 2


def test_one_large_request_takes_turns_with_other_callers(cpu):
    with cpu.held():
        calls = [cpu.send(*[tagged("bulk")] * 100)]
        cpu.wait_for("queued_images", 101)
        calls.append(cpu.send(tagged("small")))
        cpu.wait_for("queued_images", 102)
    assert [len(call.result().results) for call in calls] == [100, 1]
    assert cpu.tags().index("small") < 10


def test_huge_images_take_turns_with_small_ones(cpu):
    huge = tagged("huge", files.saved(files.picture().resize((4100, 4000)), quality=10))
    with cpu.held():
        calls = [cpu.send(huge) for _ in range(3)]
        cpu.wait_for("queued_images", 4)
        calls.append(cpu.send(tagged("small")))
        cpu.wait_for("queued_images", 5)
    assert [call.result().results[0].width for call in calls] == [4100] * 3 + [96]
    assert cpu.tags() == ["hold", "huge", "small", "huge", "huge"]


def test_slow_decodes_on_the_host_hold_up_no_small_file(cpu):
    small = files.saved(files.picture().convert("CMYK"))
    sizes = [(2000, 1500)] * 9 + [(4100, 4000)] * 2
    slow = [tagged("stall", files.with_frame_header(small, size=size)) for size in sizes]
    with cpu.flag("hold"):
        calls = [cpu.send(data) for data in slow]
        cpu.wait_for("queued_images", len(slow))
        assert all(
            result.detections for result in cpu.client.detect([small, JPEG], timeout=PATIENCE)
        )
        for call in calls:
            assert call.cancel()
        cpu.wait_for("queued_images", 0)


def test_expired_and_cancelled_requests_are_dropped_before_any_work(server):
    dropped = server.metric("dropped_images_total")
    with server.held() as holder:
        cancelled, wanted = server.send(tagged("cancelled")), server.send(tagged("wanted"))
        server.wait_for("queued_images", 3)
        cancelled.cancel()
        late = server.send(tagged("late"), timeout=0.5)
        own_limit = server.send(tagged("late"), timeout_ms=200)
        assert refusal(late)[0] == "DEADLINE_EXCEEDED"
        assert refusal(own_limit)[:2] == ("DEADLINE_EXCEEDED", "deadline_exceeded")
        server.wait_for("queued_images", 2)
    assert holder.result().results[0].detections == wanted.result().results[0].detections
    assert server.tags() == ["hold", "wanted"]
    # The late ones may have expired before they reached the worker.
    wait_until(lambda: server.metric("dropped_images_total") > dropped)


def test_a_caller_who_leaves_mid_batch_harms_nobody(server):
    other = files.saved(files.picture(seed=5))
    (expected,) = server.client.detect(other, **EVERY_BOX)
    with server.held() as holder:
        holder.cancel()
        server.wait_for("queued_images", 0)
        after = server.send(other, **WIRE_OPTIONS)  # must not be given the slot still in use
        server.wait_for("queued_images", 1)
    assert_same(wire_rows(after.result().results[0]), rows(expected.detections))


def test_a_cancelled_stream_frees_its_messages(cpu):
    with cpu.held():
        stream = cpu.stub.DetectStream(iter([request(tagged("gone"))] * 5), timeout=PATIENCE)
        cpu.wait_for("queued_images", 6)
        stream.cancel()
        cpu.wait_for("queued_images", 1)
    cpu.send(tagged("next")).result()
    assert cpu.tags() == ["hold", "next"]


def test_a_stream_that_is_not_read_is_held_back_and_stalls_nobody(cpu):
    message = request(JPEG, id="x" * 200_000)  # echoed, so that replies fill the buffers soon
    sent = []

    def messages():
        while len(sent) < 5000:
            sent.append(time.monotonic())
            yield message

    def memory():
        return sum(process.memory_info().rss for process in cpu.frontends())

    before = memory()
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(cpu.address, options) as channel:
        stream = DetectorStub(channel).DetectStream(messages(), timeout=PATIENCE)
        wait_until(lambda: len(sent) > 16 and time.monotonic() - sent[-1] > 1)
        assert len(sent) < 500
        assert memory() - before < 100 << 20
        assert all(result.detections for result in cpu.client.detect([JPEG] * 8))
        for _ in range(len(sent) + 20):
            assert next(stream).results[0].detections.detections
