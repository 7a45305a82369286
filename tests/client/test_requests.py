"""What the clients send, and what they make of the replies."""

import subprocess
import sys
import threading

import pytest

from ssdserve import DetectError, ErrorCode, Image, Options, RawPixels, Security, SetupError
from ssdserve.client.connection import addresses_of
from ssdserve.proto import detector_pb2 as pb
from tests.client.scripted_server import echo, refuse


def sized(sizes):
    return [bytes(size) for size in sizes]


def widths(results):
    return [result.width for result in results]


def test_the_client_loads_no_heavy_library():
    code = (
        "import sys, ssdserve; ssdserve.Client, ssdserve.AsyncClient;"
        "print(*{'cupy', 'onnxruntime', 'PIL', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["grpc"]


def test_one_image_is_not_taken_for_a_list(start, connect, tmp_path):
    client, path = connect(start().address), tmp_path / "a.jpg"
    path.write_bytes(b"12345")
    for single in (path, str(path), b"12345", bytearray(5), Image(b"12345")):
        assert widths(client.detect(single)) == [5]
    assert client.detect([]) == []


def test_a_long_list_is_split_by_the_servers_limits(start, connect):
    server = start(max_request_images=7, max_request_bytes=2000, accepts=2000)
    sizes = range(1, 400)
    results = connect(server.address).detect(iter(sized(sizes)))
    assert widths(results) == list(sizes)
    assert [result.id for result in results] == [str(index) for index in range(len(sizes))]
    assert max(len(request.images) for request in server.requests) == 7
    assert len(server.peers) == 4


def test_requests_overlap(start, connect):
    server, together = start(max_request_images=1), threading.Barrier(8, timeout=60)
    server.handler = lambda request, _: (together.wait(), echo(request))[1]
    assert widths(connect(server.address).detect(sized([1] * 16))) == [1] * 16


def test_sources_are_read_only_as_needed(start, connect):
    pulled = []
    sources = (pulled.append(index) or b"x" for index in range(100_000))
    results = connect(start(max_request_images=2).address).detect_iter(sources)
    assert next(results).id == "0"
    results.close()
    assert len(pulled) <= 20


def test_unreadable_and_oversized_images_fail_alone(start, connect, tmp_path):
    (tmp_path / "big.jpg").write_bytes(bytes(101))
    bad = [tmp_path / "absent.jpg", tmp_path, tmp_path / "big.jpg", bytes(101), "/dev/zero", None]
    first, *failed, last = connect(start(max_image_bytes=100).address).detect([b"1", *bad, b"22"])
    assert widths([first, last]) == [1, 2]
    assert [result.error.code for result in failed] == [
        *["unreadable_file"] * 2,
        *["too_large"] * 3,
        "invalid_argument",
    ]
    with pytest.raises(DetectError, match=r"absent\.jpg.*No such file"):
        _ = failed[0].detections


def test_a_limit_that_the_server_did_not_state_fails_only_what_exceeds_it(start, connect):
    results = connect(start(accepts=1000).address).detect(sized([600, 601, 2000, 602]))
    assert widths(results) == [600, 601, 0, 602]
    assert results[2].error.code == ErrorCode.TOO_LARGE


def test_options_travel_whole(start, connect):
    server = start()
    frame = Image(RawPixels(bytes(6), 2, 2, "nv12"), "door", Options(labels=[], regions={}))
    [result] = connect(server.address).detect(
        frame,
        "faces",
        min_score=0,
        labels="cat",
        nms="agnostic",
        label_min_scores={"cat": 0.5},
        regions={"left": (0, 0, 0.5, 1)},
        tiles=(2, 3),
        flip_vertical=False,
    )
    assert result.id == "door"
    assert server.requests == [
        pb.DetectRequest(
            model="faces",
            packed=True,
            images=[
                {
                    "raw": {"data": bytes(6), "width": 2, "height": 2, "format": 4},
                    "options": {"labels": {}, "regions": {}},
                }
            ],
            options={
                "min_score": 0,
                "labels": {"labels": ["cat"]},
                "nms": pb.NMS_MODE_AGNOSTIC,
                "label_min_scores": {"scores": {"cat": 0.5}},
                "regions": {"regions": [{"name": "left", "box": {"x2": 0.5, "y2": 1}}]},
                "tiles": {"rows": 2, "columns": 3, "overlap": 0.2},
                "flip_vertical": False,
            },
        )
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threshold": 0.5}, "min_score"),
        ({"nms": "soft"}, "per_class"),
        ({"min_score": "high"}, "high"),
        ({"max_detections": 1 << 40}, "max_detections"),
        ({"tiles": 2}, "tiles"),
        ({"timeout": float("nan")}, "timeout"),
    ],
)
def test_options_that_cannot_be_sent_are_named(start, connect, options, cause):
    with pytest.raises(DetectError, match=cause) as caught:
        connect(start().address).detect(b"x", **options)
    assert caught.value.code == ErrorCode.INVALID_ARGUMENT


def test_a_newer_servers_codes_are_understood(start, connect):
    server = start()
    novel = pb.DetectResponse(results=[{"error": {"code": "too_blurry", "message": "wipe it"}}])
    server.script = [
        lambda *_: novel,
        lambda _, context: refuse(context, "INVALID_ARGUMENT", "bad_mood"),
    ]
    client = connect(server.address)
    assert client.detect(b"x")[0].error.message == "too_blurry: wipe it"
    with pytest.raises(DetectError, match="bad_mood") as caught:
        client.detect(b"x")
    assert caught.value.code == ErrorCode.INVALID_ARGUMENT


def test_a_reply_without_an_answer_is_no_empty_scene(start, connect):
    server = start()
    server.script = [lambda *_: pb.DetectResponse(results=[{}]), lambda *_: pb.DetectResponse()]
    client = connect(server.address)
    assert client.detect(b"x")[0].error.code == ErrorCode.INTERNAL
    with pytest.raises(DetectError, match="0 results for 1"):
        client.detect(b"x")


def test_misuse_is_explained(start, connect):
    with pytest.raises(SetupError, match="HOST:PORT"):
        connect("http://localhost:8080")
    client = connect(start().address)
    client.close()
    with pytest.raises(DetectError, match="closed"):
        client.detect(b"x")


def test_bad_credentials_are_named_before_any_call(start, connect, tmp_path):
    junk = tmp_path / "junk.pem"
    junk.write_text("no certificate")
    for settings, cause in [
        ({"ca": tmp_path / "absent.pem"}, "cannot read"),
        ({"ca": junk}, "no PEM certificate"),
        ({"cert": junk, "key": junk}, "unencrypted key"),
        ({"cert": junk}, "both"),
        ({"token": "two\nlines"}, "one line"),
    ]:
        with pytest.raises(SetupError, match=cause):
            connect(start().address, Security(**settings)).detect(b"x")
    assert "secret" not in repr(Security(token="secret"))


def test_protobuf_reads_our_framing_around_each_step_of_a_varint(start, connect):
    server = start()
    sizes = [0, *(step + nudge for step in (1 << 7, 1 << 14) for nudge in range(-16, 2)), 1 << 21]
    images = [*sized(sizes), *(RawPixels(data, 1, 1) for data in sized(sizes))]
    assert widths(connect(server.address).detect(images)) == sizes * 2


@pytest.mark.parametrize("address", ["50051", ":50051", "a:99999", "[::1]:65536", "a\udcff:1"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(SetupError, match="HOST:PORT"):
        addresses_of(address)


def test_only_an_address_without_a_port_is_changed():
    whole = ["a:65535", "[::1]:1", "unix:/run/99999", "dns:///a:1", "ipv4:127.0.0.1:1,127.0.0.2:1"]
    assert addresses_of([*whole, "10.0.0.1", "[::1]"]) == [*whole, "10.0.0.1:50051", "[::1]:50051"]
