"""Limits and overload. The server here is set up by environment variables."""

import os
import resource
import statistics
import threading
from dataclasses import asdict

import grpc
import numpy as np
import pytest

from ssdserve import Client, DetectError, Security
from ssdserve.limits import MIB, Limits
from ssdserve.proto import detector_pb2 as pb
from tests.server.rig import CPU, JPEG, PATIENCE, refusal, request, running, tagged, wait_until
from tests.support import image_files as files

LIMITS = Limits(
    max_image_bytes=MIB,
    max_request_bytes=2 * MIB,
    max_request_images=6,
    max_pixels=1_000_000,
    max_detections=50,
    max_crops=5,
    max_jpeg_segments=40,
    max_jpeg_scans=12,
    max_queued_images=8,
    max_queued_bytes=3 * MIB,
)


@pytest.fixture(scope="module")
def strict(tmp_path_factory, tiny_model):
    env = os.environ | {f"SSDSERVE_{k.upper()}": str(v) for k, v in asdict(LIMITS).items()}
    env["SSDSERVE_MODEL"] = str(tiny_model)
    with running(tmp_path_factory.mktemp("strict"), *CPU, env=env) as rig:
        yield rig


def padded(size, jpeg=JPEG):
    return jpeg.ljust(size, b"\0")


def test_limits_are_settable_and_published(strict):
    info = strict.client.list_models()
    assert (info.limits, info.models[0].defaults.max_detections) == (LIMITS, 50)


def test_an_image_past_a_limit_fails_alone(strict):
    progressive = files.saved(files.picture(), progressive=True)
    square = files.picture().resize((1000, 1000))
    for within, past, words in (
        (padded(MIB - 1), padded(MIB + 1), "1,048,576"),
        (files.saved(square), files.saved(square.resize((1001, 1000))), "max_pixels"),
        (files.saved(square, "GIF"), files.saved(square.resize((1001, 1000)), "GIF"), "max_pixels"),
        (JPEG, files.with_segments(JPEG, files.segment(0xFE, b"") * 40), "max_jpeg_segments"),
        (progressive, files.with_scans(progressive, 3), "max_jpeg_scans"),
    ):
        good, bad = strict.send(within, past).result().results
        assert good.HasField("detections"), good.error
        assert (bad.error.code, words in bad.error.message) == ("too_large", True), bad.error


def test_a_request_past_a_limit_fails_whole(strict):
    assert len(strict.send(*[JPEG] * 6).result().results) == 6
    assert len(strict.send(*[padded(MIB)] * 2).result().results) == 2
    for images, words in (([JPEG] * 7, "7 images"), ([padded(MIB)] * 2 + [JPEG], "bytes")):
        status, code, message = refusal(strict.send(*images))
        assert (status, code, words in message) == ("RESOURCE_EXHAUSTED", "too_large", True)
    assert refusal(strict.send(bytes(4 * MIB)))[0] == "RESOURCE_EXHAUSTED"  # by gRPC, unread
    assert "1 to 50" in refusal(strict.send(JPEG, options={"max_detections": 51}))[2]
    tiles = {"tiles": {"rows": 1, "columns": 5}}
    assert "--max-crops" in refusal(strict.send(JPEG, options=tiles))[2]


def test_the_client_splits_what_is_too_much_for_one_request(strict):
    results = strict.client.detect([padded(MIB // 2)] * 10 + [JPEG] * 20)
    assert [result.detections for result in results] == [results[0].detections] * 30


def test_the_excess_is_refused_at_once_and_takes_no_memory(strict):
    (frontend,) = strict.frontends()
    with strict.held() as holder:
        accepted = [holder, *(strict.send(JPEG) for _ in range(7))]
        strict.wait_for("queued_images", 8)
        refused, before = strict.metric("requests_total", code="overloaded"), None
        for _ in range(10):  # all answered while the worker is stuck
            for call in [strict.send(padded(MIB)) for _ in range(30)]:
                assert refusal(call)[:2] == ("UNAVAILABLE", "overloaded")
            before = before or frontend.memory_info().rss
        assert frontend.memory_info().rss - before < 64 * MIB
        (reply,) = strict.stub.DetectStream(iter([request(JPEG, id="s")]), timeout=PATIENCE)
        assert (reply.id, reply.error.code, reply.error.retryable) == ("s", "overloaded", True)
        assert strict.health() == "SERVING"
        strict.wait_for("requests_total", refused + 301, code="overloaded")
    assert all(call.result().results[0].detections.detections for call in accepted)


@pytest.mark.parametrize(
    "fields",
    [
        {"images": [{"encoded": padded(MIB)}]},
        {"images": [{"encoded": JPEG, "id": "x" * MIB}]},
        {"images": [{"encoded": JPEG}], "id": "x" * MIB},
    ],
    ids=["content", "image id", "request id"],
)
def test_queued_bytes_are_bounded(strict, fields):
    message = pb.DetectRequest(**fields)
    with strict.held():
        accepted = [strict.stub.Detect.future(message) for _ in range(2)]
        strict.wait_for("queued_images", 3)
        assert refusal(strict.stub.Detect.future(message, timeout=PATIENCE))[1] == "overloaded"
    assert all(call.result().results for call in accepted)


def test_cancelling_is_no_way_round_the_bound(strict):
    with strict.held():
        for _ in range(2):
            call = strict.send(padded(MIB))
            strict.wait_for("queued_images", 2)
            call.cancel()
            strict.wait_for("queued_images", 1)
        assert refusal(strict.send(padded(MIB)))[1] == "overloaded"
    assert strict.client.detect(padded(MIB))[0].detections


def test_a_call_that_ends_while_it_arrives_counts_as_cancelled_and_logs_nothing(strict):
    cancelled, logged = strict.metric("requests_total", code="cancelled"), len(strict.events())
    unfinished = threading.Event()
    method = strict.channel.stream_unary("/ssdserve.v1.Detector/Detect")
    assert refusal(method.future(iter(unfinished.wait, True), timeout=1))[0] == "DEADLINE_EXCEEDED"
    unfinished.set()
    for _ in range(50):  # now and then gRPC ends such a call before its handler knows
        with Security().channel(strict.address) as channel:
            detect = channel.unary_unary("/ssdserve.v1.Detector/Detect")
            call = detect.future(bytes(4 * MIB), compression=grpc.Compression.Gzip)
            assert refusal(call)[0] == "RESOURCE_EXHAUSTED"
    wait_until(lambda: strict.metric("requests_total", code="cancelled") > cancelled)
    assert [event for event in strict.events()[logged:] if event["level"] != "debug"] == []


def test_a_full_queue_refuses_a_request_unread(strict):
    with strict.held():
        accepted = strict.send(*[JPEG] * 4)
        strict.wait_for("queued_images", 5)
        rest = strict.client.list_models().limits.max_queued_images - 5
        strict.send(*[JPEG] * rest).add_done_callback(lambda _: None)
        strict.wait_for("queued_images", 5 + rest)
        unfinished = threading.Event()
        method = strict.channel.stream_unary("/ssdserve.v1.Detector/Detect")
        call = method.future(iter(unfinished.wait, True), timeout=PATIENCE)
        assert refusal(call)[1] == "overloaded"
        unfinished.set()
    assert len(accepted.result().results) == 4
    assert strict.client.detect(JPEG)[0].detections


def test_the_client_outwaits_a_full_queue_also_with_a_large_request(strict):
    results = []
    caller = threading.Thread(target=lambda: results.extend(strict.client.detect(padded(MIB))))
    with strict.held():
        fillers = [strict.send(tagged("filler")) for _ in range(7)]
        strict.wait_for("queued_images", 8)
        with Client(strict.address, retry_seconds=0) as hasty, pytest.raises(DetectError) as caught:
            hasty.detect(JPEG)
        refused = strict.metric("requests_total", code="overloaded")
        caller.start()
        wait_until(lambda: strict.metric("requests_total", code="overloaded") >= refused + 3)
    caller.join()
    assert (caught.value.code, caught.value.retryable) == ("overloaded", True)
    assert results[0].detections
    assert all(call.result().results for call in fillers)


def test_refusals_come_before_the_memory_is_spent(tmp_path, tiny_model):
    progressive = files.saved(files.picture(), progressive=True)
    bombs = [
        files.with_frame_header(JPEG, size=(65000, 65000)),
        files.with_frame_header(progressive, size=(65000, 65000)),
        files.with_scans(files.with_frame_header(progressive, size=(11000, 11000)), 1000),
        files.png_header(50_000, 50_000) + files.png_chunk(b"IDAT", bytes(100)),
    ]
    count = 20_000_000
    label_list = b"\x0a\x00" * count
    hollow = [b"\x1a\x00" * count, field(4, field(4, label_list))]
    hollow.append(field(3, field(3, field(4, label_list))))
    with running(tmp_path, "--model", tiny_model, *CPU) as rig:
        rig.client.detect([progressive] * 16)  # its threads have started
        processes = [*rig.frontends(), *rig.workers()]
        for process in processes:
            process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms + 512 * MIB,) * 2)
        results = rig.send(*bombs).result().results
        assert [result.error.code for result in results] == ["too_large"] * len(bombs)
        for message in hollow:
            call = rig.channel.unary_unary("/ssdserve.v1.Detector/Detect").future(message)
            assert refusal(call)[1] == "too_large"
        assert rig.client.detect(JPEG)[0].detections
        assert [*rig.frontends(), *rig.workers()] == processes


def field(number, payload):
    length = [len(payload) >> shift & 127 | 128 for shift in (0, 7, 14, 21)]
    return bytes([number << 3 | 2, *length, 0]) + payload


@pytest.mark.parametrize(
    ("tag", "fields", "code"),
    [
        ("any", {"model": "none"}, "unknown_model"),
        ("any", {"timeout_ms": 0}, "deadline_exceeded"),
        ("oom", {}, "out_of_memory"),
    ],
)
def test_a_failed_call_gives_its_memory_back_at_once(cpu, tag, fields, code):
    message, sizes = request(padded(40 * MIB, tagged(tag)), **fields), []
    for _ in range(12):
        call = cpu.stub.Detect.future(message, timeout=PATIENCE)
        assert code == (refusal(call)[1] if fields else call.result().results[0].error.code)
        sizes.append(sum(process.memory_info().rss for process in cpu.frontends()))
    # Kept, each would add its whole size; the allocator's own pools grow by less, and not for long.
    assert statistics.median(np.diff(sizes)) < 20 * MIB
