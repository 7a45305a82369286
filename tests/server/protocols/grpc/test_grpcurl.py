"""Our own API, called by a program that knows it only through reflection."""

import base64
import json
import subprocess

import numpy as np
import pytest

from tests.server.protocols import scene


def grpcurl(two_models, *words, flags=(), request=None):
    data = () if request is None else ("-d", "@")
    command = [scene.program("grpcurl"), "-plaintext", *flags, *data, two_models.address, *words]
    return subprocess.run(command, input=request, capture_output=True, text=True, timeout=60)


def detect_request(**fields):
    image = {"id": "a.jpg", "encoded": base64.b64encode(scene.picture()).decode()}
    return json.dumps({"images": [image], **fields})


def test_every_listed_service_can_be_described(two_models):
    services = grpcurl(two_models, "list").stdout.split()
    assert sorted(services) == [
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
        "inference.GRPCInferenceService",
        "ssdserve.v1.Detector",
    ]
    described = grpcurl(two_models, "describe")
    assert described.returncode == 0, described.stderr
    assert "rpc Detect ( .ssdserve.v1.DetectRequest )" in described.stdout


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_each_version_of_reflection(two_models, version):
    method = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    assert "ssdserve.v1" in grpcurl(two_models, method, request='{"list_services": ""}').stdout


def test_the_inference_service_and_its_health(two_models):
    name = "inference.GRPCInferenceService"
    reply = grpcurl(two_models, f"{name}/ModelMetadata", request='{"name": "tiny"}')
    assert json.loads(reply.stdout)["inputs"][0]["name"] == "images"
    health = grpcurl(
        two_models, "grpc.health.v1.Health/Check", request=json.dumps({"service": name})
    )
    assert json.loads(health.stdout) == {"status": "SERVING"}


def test_detect(two_models, client):
    request = detect_request(options={"min_score": 0.4})
    reply = json.loads(grpcurl(two_models, "ssdserve.v1.Detector/Detect", request=request).stdout)
    found = reply["results"][0]["detections"]["detections"]
    (expected,) = client.detect(scene.picture(), min_score=0.4)
    assert [one["label"] for one in found] == expected.labels != []
    boxes = [[one["box"].get(edge, 0) for edge in ("x1", "y1", "x2", "y2")] for one in found]
    np.testing.assert_array_equal(np.float32(boxes), expected.boxes)


def test_a_stream_and_health(two_models):
    requests = detect_request(id="one", model="absent") + detect_request(id="two")
    replies = grpcurl(two_models, "ssdserve.v1.Detector/DetectStream", request=requests).stdout
    first, second = json.loads("[" + replies.replace("\n}\n{", "},{") + "]")
    assert (first["id"], first["error"]["code"]) == ("one", "unknown_model")
    assert second["id"] == "two" and second["results"][0]["width"] == 320
    health = grpcurl(two_models, "grpc.health.v1.Health/Check")
    assert json.loads(health.stdout) == {"status": "SERVING"}


def test_a_token(locked_server):
    method = "ssdserve.v1.Detector/ListModels"
    assert "Unauthenticated" in grpcurl(locked_server, method).stderr
    allowed = grpcurl(locked_server, method, flags=("-H", f"authorization: Bearer {scene.TOKEN}"))
    assert json.loads(allowed.stdout)["models"][0]["name"] == "tiny"
