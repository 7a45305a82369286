"""Small requests that ask for much: each is answered, or refused before the cost is paid."""

import gc
import gzip
import json
import random
import tracemalloc
import zlib

import numpy as np
import pytest
import requests

from ssdserve import DetectError, Image, Options
from ssdserve.limits import MIB, Limits
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto import inference_pb2
from ssdserve.proto.options import options_from, options_message
from ssdserve.server.frontend import planner
from ssdserve.server.ipc.pool_state import served_models
from ssdserve.server.protocols import parameters
from tests.server.protocols.scene import MOST_BYTES, WHOLE, picture
from tests.server.rig import JPEG, refusal, request
from tests.support.tiny_model import tiny_bundle

ALL_BOXES = {"min_score": 0, "iou_threshold": 1, "nms_topk": 0, "max_detections": 1000}
INFER = "/inference.GRPCInferenceService/ModelInfer"


def long_zones(letter):
    return {f"{number:02}".ljust(256, letter): WHOLE for number in range(32)}


def large_polygons(seed):
    corners = np.random.default_rng(seed).random((64, 64, 2)).tolist()
    return Options(zones=dict(zip(map(str, range(32)), corners, strict=False)), ignore=corners[32:])


@pytest.mark.parametrize("packed", [False, True])
def test_a_reply_past_its_bound_is_refused(cpu, packed):
    options = options_message(Options(zones=long_zones("z"), **ALL_BOXES))
    (one,) = cpu.send(JPEG, options=options).result().results
    count = Limits.max_reply_bytes // one.ByteSize() + 1
    status, code, message = refusal(cpu.send(*[JPEG] * count, options=options, packed=packed))
    assert (status, code, "max_reply_bytes" in message) == ("RESOURCE_EXHAUSTED", "too_large", True)


def test_the_client_splits_a_call_whose_reply_would_be_too_large(cpu):
    results = cpu.client.detect([JPEG] * 96, zones=long_zones("z"), **ALL_BOXES)
    assert sum(len(result.scores) for result in results) * 32 * 256 > Limits.max_reply_bytes
    assert all(result.detections[0] == results[0].detections[0] for result in results[::9])


def test_the_bound_counts_what_json_makes_of_a_name(url):
    options = ALL_BOXES | {"tiles": "2x2", "zones": json.dumps(long_zones("\1"))}  # six bytes each
    reply = requests.post(f"{url}/v1/detect", options, files=[("image", JPEG)] * 8)
    assert (reply.status_code, "max_reply_bytes" in reply.text) == (413, True)


def test_megabytes_of_options_are_refused_and_the_client_sends_them_in_parts(cpu):
    own = [large_polygons(seed) for seed in range(24)]
    images = [pb.Image(encoded=JPEG, options=options_message(options)) for options in own]
    _, code, message = refusal(cpu.stub.Detect.future(pb.DetectRequest(images=images)))
    assert (code, "options take" in message) == ("too_large", True)
    repeated = cpu.stub.Detect(pb.DetectRequest(images=images[:1] * 24))
    assert [result.HasField("detections") for result in repeated.results] == [True] * 24
    results = cpu.client.detect([Image(JPEG, options=options) for options in own])
    assert [result.error for result in results] == [None] * 24


def test_what_is_remembered_of_options_is_bounded(monkeypatch):
    for module in (planner, parameters):
        monkeypatch.setattr(module, "_CACHE_BYTES", MIB)
    plans = planner.Planner(served_models([tiny_bundle()], ["cpu"])[0], Limits())
    known = parameters.OptionsCache(lambda sent: options_from(pb.Options.FromString(sent)))
    sent = [options_message(large_polygons(seed)).SerializeToString() for seed in range(12)]
    tiled = plans.plan(Options(tiles=(8, 8)))
    tracemalloc.start()
    try:
        for each in sent:
            plans.image_plan(plans.plan(Options()), known.read(each, {}, None))
        for width in range(100, 400):
            plans.plan(tiled.given).view_plans[width, 100, 1]
        del tiled
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 3 * MIB
    finally:
        tracemalloc.stop()


def endless(entry):
    for _ in range(70_000):
        yield entry
    raise AssertionError("the entries are read to their end")


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("regions", lambda: endless(None)),
        ("zones", lambda: endless(None)),
        ("zones", lambda: [("door", endless((0, 0)))]),
        ("ignore", lambda: endless(None)),
        ("ignore", lambda: [endless(0.5)]),
        ("labels", lambda: endless(None)),
        ("label_min_scores", lambda: endless(None)),
    ],
)
def test_entries_are_counted_before_they_are_checked(name, make):
    with pytest.raises(DetectError, match="too many"):
        Options.of({name: make()})


def test_every_protocol_counts_first(cpu, url):
    options = {"regions": {"regions": [{}] * 300_000}}  # each of which is also wrong
    assert "too many regions" in refusal(cpu.stub.Detect.future(request(JPEG, options=options)))[2]
    reply = requests.post(url, {"regions": json.dumps([0] * 100_000)}, files={"image": JPEG})
    assert "too many regions" in reply.text
    for many in {"outputs": [{}] * 999}, {"parameters": {str(n): {} for n in range(999)}}:
        message = inference_pb2.ModelInferRequest(model_name="tiny", **many).SerializeToString()
        assert "the limit is 256" in refusal(cpu.channel.unary_unary(INFER).future(message))[2]


@pytest.mark.parametrize(
    ("name", "compress"), [("GZip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_compressed_body_is_held_to_the_limits_as_it_grows(url, name, compress):
    def post(body, **headers):
        return requests.post(url, body, headers={"Content-Encoding": name} | headers)

    file = picture().ljust(MOST_BYTES - 300_000, b"\0") + random.Random(0).randbytes(299_000)
    expected = requests.post(url, file).json()["results"]
    assert post(compress(file)).json()["results"] == expected and expected[0]["detections"]
    form = requests.Request("POST", url, files={"image": ("0", file)}).prepare()
    kind = {"Content-Type": form.headers["Content-Type"]}
    assert post(compress(form.body), **kind).json()["results"] == expected
    for body, status, words in (
        (compress(bytes(50 * MIB), 1), 413, "the limit is"),
        (compress(file)[:-3], 400, "cut short"),
        (compress(file) + b"more", 400, "goes on after"),
        (file, 400, "Content-Encoding"),
    ):
        reply = post(body)
        assert (reply.status_code, words in reply.text) == (status, True)
