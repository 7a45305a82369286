"""The API's promises, on the wire."""

import math

import grpc
import numpy as np
import onnxruntime
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import ssdserve
from ssdserve import Image, Options
from ssdserve.limits import Limits
from ssdserve.proto import detector_pb2 as pb
from tests.server.boxes import EVERY_BOX, MIN_SCORE, assert_same, rows
from tests.server.rig import JPEG, PATIENCE, refusal, request
from tests.support import image_files as files
from tests.support.tiny_model import LABELS, SIDE, tiny_bundle


def found(server, **options):
    return server.client.detect(JPEG, **options)[0].detections


def largest_overlap(detections, same_class):
    def iou(a, b):
        width, height = min(a.x2, b.x2) - max(a.x1, b.x1), min(a.y2, b.y2) - max(a.y1, b.y1)
        shared = max(width, 0) * max(height, 0)
        return shared / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - shared)

    # NMS sees boxes before they are clipped, so only those clear of the edges tell.
    inner = [d for d in detections if min(d.box) > 0 and d.box.x2 < 96 and d.box.y2 < 64]
    pairs = [(a, b) for i, a in enumerate(inner) for b in inner[:i]]
    return max(iou(a.box, b.box) for a, b in pairs if (a.label == b.label) == same_class)


def test_boxes_are_the_networks_own(server):
    bundle, pixels = tiny_bundle(), np.asarray(files.picture(SIDE, SIDE))
    session = onnxruntime.InferenceSession(bundle.network, providers=["CPUExecutionProvider"])
    images = np.float32(pixels.transpose(2, 0, 1)[None]) / 128 - 1
    (steps,), (logits,) = session.run(["boxes", "scores"], {"images": images})
    centres = bundle.anchors[:, :2] + 0.1 * steps[:, :2] * bundle.anchors[:, 2:]
    halves = np.exp(0.2 * steps[:, 2:]) * bundle.anchors[:, 2:] / 2
    boxes = np.hstack([centres - halves, centres + halves]).clip(0, 1) * SIDE
    scores = 1 / (1 + np.exp(-logits))
    passing = np.argwhere(scores >= MIN_SCORE)
    expected = np.array([(c, scores[a, c], *boxes[a]) for a, c in passing if LABELS[c]])

    (result,) = server.client.detect(pixels, **EVERY_BOX)
    assert_same(rows(result.detections), expected, pixels=0.1)
    assert all(LABELS[d.class_id] == d.label for d in result.detections)
    assert list(result.scores) == sorted(result.scores, reverse=True)


def test_a_reply_echoes_ids_and_a_bad_image_fails_alone(server):
    contents = {"a": JPEG, "empty": b"", "cut": JPEG[:900], "text": b"hello", "b": JPEG}
    images = [pb.Image(id=name, encoded=data) for name, data in contents.items()]
    reply = server.stub.Detect(pb.DetectRequest(id="r", images=[*images, pb.Image(id="unset")]))
    assert (reply.id, reply.model, reply.model_version) == ("r", "tiny", tiny_bundle().version)
    assert [(r.id, r.error.code, r.error.retryable) for r in reply.results] == [
        ("a", "", False),
        ("empty", "empty_image", False),
        ("cut", "truncated_image", False),
        ("text", "not_an_image", False),
        ("b", "", False),
        ("unset", "empty_image", False),
    ]
    a, b = reply.results[0], reply.results[4]
    assert (a.width, a.height) == (96, 64)
    assert a.detections.detections
    assert a.detections == b.detections
    assert 0 < reply.timing.network_ms <= reply.timing.total_ms


def test_an_empty_scene_and_an_empty_request_are_answers(server):
    (result,) = server.send(JPEG, options=pb.Options(min_score=1)).result().results
    assert (result.WhichOneof("outcome"), list(result.detections.detections)) == ("detections", [])
    assert list(server.send().result().results) == []


def test_thresholds_and_counts(server):
    everything = found(server, min_score=0.05)
    assert found(server) == [d for d in everything if d.score >= 0.3]
    assert found(server, min_score=0.05, max_detections=3) == everything[:3]
    assert 3 < len(found(server)) < len(everything)


def test_label_filters_come_before_the_count(server):
    everything = found(server, min_score=0.02, max_detections=1000)
    weak = next(d.label for d in reversed(everything) if d.label != everything[0].label)
    only = found(server, min_score=0.02, labels=[weak], max_detections=2)
    assert only == [d for d in everything if d.label == weak][:2]
    mixed = found(server, min_score=0.9, label_min_scores={weak: 0.02})
    assert mixed == [d for d in everything if d.label == weak or d.score >= 0.9]


def test_nms_modes(server):
    def run(**options):
        return found(server, **{"min_score": 0.01, "max_detections": 1000} | options)

    assert largest_overlap(run(iou_threshold=0.9), same_class=True) > 0.3
    per_class = run(iou_threshold=0.3)
    assert largest_overlap(per_class, same_class=True) <= 0.3
    assert largest_overlap(per_class, same_class=False) == 1
    assert 0.3 < largest_overlap(run(iou_threshold=0.3, nms="best_class"), same_class=False) < 1
    agnostic = run(iou_threshold=0.3, nms="agnostic")
    assert largest_overlap(agnostic, same_class=False) <= 0.3
    assert run(iou_threshold=0.3, nms="best_class", force_suppress=True) == agnostic
    assert len(run(iou_threshold=1, nms="agnostic", nms_topk=5)) == 5


def test_an_images_options_override_the_requests(server):
    own = [None, Options(max_detections=5), Options(min_score=1), Options(min_score=math.nan)]
    images = [Image(JPEG, options=options) for options in own]
    plain, more, none, bad = server.client.detect(images, min_score=0.05, max_detections=2)
    assert [len(result.detections) for result in (plain, more, none)] == [2, 5, 0]
    assert (bad.error.code, "min_score" in bad.error.message) == ("invalid_argument", True)


def region(name="r", x1=0, x2=1):
    return {"name": name, "box": {"x1": x1, "y1": 0, "x2": x2, "y2": 1}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_score": math.nan}, "from 0 to 1"),
        ({"min_score": 50}, "from 0 to 1"),
        ({"iou_threshold": -math.inf}, "from 0 to 1"),
        ({"max_detections": 0}, "from 1 to 1000"),
        ({"max_detections": 1001}, "from 1 to 1000"),
        ({"nms_topk": -2}, "from -1 to"),
        ({"nms": 99}, "per_class, best_class, agnostic, weighted"),
        ({"labels": {"labels": ["Cat"]}}, "cat, dog, bird"),
        ({"labels": {"labels": ["é" * 100_000]}}, "cat, dog, bird"),
        ({"labels": {"labels": ["cat"] * 5000}}, "entries"),
        ({"label_min_scores": {"scores": {"cow": 0.5}}}, "cat, dog, bird"),
        ({"label_min_scores": {"scores": {"cat": math.nan}}}, "from 0 to 1"),
        ({"tiles": {"rows": 9, "columns": 9}}, "too many tiles"),
        ({"tiles": {"rows": -2, "columns": -2}}, "tiles.rows"),
        ({"tiles": {"rows": 2, "columns": 2, "overlap": 1}}, "from 0 to 0.9"),
        ({"regions": {"regions": [region()] * 66}}, "too many regions"),
        ({"regions": {"regions": [region(x2=640)]}}, "from 0 to 1"),
        ({"regions": {"regions": [region(x1=math.nan)]}}, "from 0 to 1"),
        ({"regions": {"regions": [region(x1=1)]}}, "x1 < x2"),
        ({"regions": {"regions": [region(name="")]}}, "needs a name"),
        ({"regions": {"regions": [region()]}, "tiles": {"rows": 2, "columns": 2}}, "not both"),
    ],
)
def test_a_bad_option_fails_the_request_and_says_what_is_valid(cpu, options, words):
    status, code, message = refusal(cpu.send(JPEG, options=options))
    assert (status, code) == ("INVALID_ARGUMENT", "invalid_argument")
    assert words in message


def test_an_unknown_model_lists_the_known(cpu):
    status, code, message = refusal(cpu.send(JPEG, model="x" * 100_000))
    assert (status, code) == ("NOT_FOUND", "unknown_model")
    assert message.endswith("boxed, tiny")


def test_raw_pixels_that_do_not_add_up_fail_alone(server):
    def raw(size, width, height, format="PIXEL_FORMAT_RGB"):
        return {"raw": {"data": bytes(size), "width": width, "height": height, "format": format}}

    images = [raw(47, 4, 4), raw(0, 0, 4), raw(48, 4, 4, 0), raw(48, 4, 4, 77)]
    images += [raw(9, 3, 2, "PIXEL_FORMAT_NV12"), raw(3, 2**32 - 1, 2**32 - 1)]
    images += [raw(70_000, 70_000, 1, "PIXEL_FORMAT_GREY"), raw(48, 4, 4)]
    results = server.stub.Detect(pb.DetectRequest(images=images)).results
    assert [r.error.code for r in results] == [*["invalid_argument"] * 5, *["too_large"] * 2, ""]


def test_bytes_that_are_no_request(cpu):
    method = "/ssdserve.v1.Detector/Detect"
    assert refusal(cpu.channel.unary_unary(method).future(JPEG))[1] == "invalid_argument"
    assert refusal(cpu.channel.stream_unary(method).future(iter([])))[1] == "invalid_argument"


def test_a_stream_answers_in_order_and_outlives_bad_messages(server):
    slow = files.saved(files.picture(900, 700), "PNG", compress_level=1)
    messages = [
        request(slow, id="slow"),
        request(JPEG, id="model", model="none"),
        request(JPEG, id="option", options={"min_score": 2}),
        request(JPEG, id="late", timeout_ms=0),
        request(*[b""] * 257, id="many"),
        *(request(JPEG, id=str(number)) for number in range(20)),
    ]
    stream = server.channel.stream_stream(
        "/ssdserve.v1.Detector/DetectStream", None, pb.DetectResponse.FromString
    )
    replies = stream(iter([b"\xff", *(m.SerializeToString() for m in messages)]), timeout=PATIENCE)
    assert [(reply.id, reply.error.code, len(reply.results)) for reply in replies] == [
        ("", "invalid_argument", 0),
        ("slow", "", 1),
        ("model", "unknown_model", 0),
        ("option", "invalid_argument", 0),
        ("late", "deadline_exceeded", 0),
        ("many", "too_large", 0),
        *((str(number), "", 1) for number in range(20)),
    ]


def test_list_models(cpu):
    info = cpu.client.list_models()
    assert (info.default_model, info.device, info.load_failures) == ("tiny", "cpu", ())
    assert (info.limits, info.server_version) == (Limits(), ssdserve.__version__)
    boxed, tiny = info.models
    assert (boxed.name, tiny.name, tiny.version) == ("boxed", "tiny", tiny_bundle().version)
    assert (tiny.labels, tiny.class_ids) == (("cat", "dog", "bird"), (1, 2, 4))
    assert (tiny.input_width, tiny.input_height) == (SIDE, SIDE)
    assert (tiny.defaults.min_score, tiny.defaults.nms) == (pytest.approx(0.3), "per_class")


def test_health(cpu):
    names = ("", "ssdserve.v1.Detector", "liveness", "other")
    assert [cpu.health(name) for name in names] == [*["SERVING"] * 3, "NOT_FOUND"]


def test_reflection_describes_the_service(cpu):
    with grpc.insecure_channel(cpu.address, [("grpc.enable_http_proxy", 0)]) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"ssdserve.v1.Detector", "grpc.health.v1.Health"} <= set(database.get_services())
        (service,) = database.FindFileContainingSymbol("ssdserve.v1.Detector").service
    assert [method.name for method in service.method] == ["Detect", "DetectStream", "ListModels"]
