"""NVIDIA's own client, in the same process as our stubs."""

import base64
import json
import queue
import re
import struct
import subprocess

import grpc
import numpy as np
import pytest

from ssdserve import __version__
from ssdserve.proto import inference_pb2
from tests.server.protocols import scene
from tests.server.protocols.scene import picture
from tests.server.protocols.tensors import assert_same, padded

triton = pytest.importorskip("tritonclient.grpc")
theirs = triton.service_pb2
Refusal = triton.InferenceServerException


@pytest.fixture(scope="module")
def connection(two_models):
    with triton.InferenceServerClient(two_models.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def stub(two_models):
    with grpc.insecure_channel(two_models.address) as channel:
        yield triton.service_pb2_grpc.GRPCInferenceServiceStub(channel)


def inputs(*files, shape=None):
    tensor = triton.InferInput("images", shape or [len(files)], "BYTES")
    tensor.set_data_from_numpy(np.array(files, object).reshape(tensor.shape()))
    return [tensor]


def test_our_messages_have_tritons_numbers_and_types():
    def compare(ours, original):
        for field in ours.fields:
            twin = original.fields_by_name[field.name]
            assert (field.number, field.type) == (twin.number, twin.type), field.full_name
            assert field.is_repeated == twin.is_repeated
            if field.message_type:
                compare(field.message_type, twin.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert twin.enum_type.values_by_name[value.name].number == value.number

    shared = {
        "ReadyResponse": ["ServerReadyResponse", "ModelReadyResponse"],
        "ModelRequest": ["ModelReadyRequest", "ModelMetadataRequest", "ModelConfigRequest"],
        "Parameter": ["InferParameter"],
        "Empty": [],
        "Tensor": [],  # compared where it is used
    }
    for name, message in inference_pb2.DESCRIPTOR.message_types_by_name.items():
        for original in shared.get(name, [name]):
            compare(message, getattr(theirs, original).DESCRIPTOR)


def test_health_and_metadata(connection, client):
    versions = {model.name: model.version for model in client.list_models().models}
    assert connection.is_server_live() and connection.is_server_ready()
    assert connection.get_server_metadata().version == __version__
    for version in ("", "1", versions["tiny"]):
        assert connection.is_model_ready("tiny", version)
    assert not connection.is_model_ready("tiny", "2")
    assert not connection.is_model_ready("absent")
    assert connection.get_model_metadata("tiny").versions == [versions["tiny"]]
    listed = connection.get_model_repository_index().models
    assert {model.name: model.version for model in listed if model.state == "READY"} == versions
    with pytest.raises(Refusal, match=r"NOT_FOUND.*the server has"):
        connection.get_model_metadata("absent")


def test_metadata_and_config_describe_what_comes(connection):
    metadata, config = connection.get_model_metadata("tiny"), connection.get_model_config("tiny")
    sent = connection.infer("tiny", inputs(picture())).get_response().outputs
    assert [(t.name, t.datatype) for t in metadata.inputs] == [("images", "BYTES")]
    assert [(t.name, t.dims) for t in config.config.input] == [("images", [1])]
    assert config.config.max_batch_size == scene.MOST_IMAGES
    for tensor, described, configured in zip(
        sent, metadata.outputs, config.config.output, strict=True
    ):
        assert tensor.name == described.name == configured.name
        assert tensor.datatype == described.datatype
        kind = triton.model_config_pb2.DataType.Name(configured.data_type)
        assert kind == "TYPE_" + tensor.datatype.replace("BYTES", "STRING")
        assert configured.dims == described.shape[1:]
        assert all(d in (-1, n) for d, n in zip(described.shape, tensor.shape, strict=True))


@pytest.mark.parametrize("shape", [[3], [3, 1]])
def test_a_batch_of_unequal_files(connection, client, shape):
    files = picture(0), picture(1, (90, 200), orientation=6), picture(2, kind="PNG")
    answer = connection.infer(scene.ODD_MODEL, inputs(*files, shape=shape), request_id="r-1")
    results = client.detect(files, scene.ODD_MODEL)
    assert len({len(result.detections) for result in results}) > 1  # so there is padding
    assert_same(answer, results)
    reply = answer.get_response()
    assert (reply.id, reply.model_name) == ("r-1", scene.ODD_MODEL)
    assert reply.model_version == results[0].model_version


@pytest.mark.parametrize(("keywords", "texts"), scene.OPTIONS)
def test_options_as_parameters(connection, client, keywords, texts):
    expected = client.detect(picture(), **keywords)
    assert expected != client.detect(picture())
    typed = {n: v if isinstance(v, int | float) else texts[n] for n, v in keywords.items()}
    for parameters in (typed, texts):
        assert_same(connection.infer("tiny", inputs(picture()), parameters=parameters), expected)


def test_the_clients_own_parameters(connection, client):
    hints = {"sequence_id": 7, "sequence_start": True, "priority": 1, "timeout": 60_000_000}
    answer = connection.infer("tiny", inputs(picture()), "1", parameters={"min_score": 0}, **hints)
    assert_same(answer, client.detect(picture(), min_score=0))
    with pytest.raises(Refusal, match="DEADLINE_EXCEEDED"):
        connection.infer("tiny", inputs(picture()), timeout=1)


def test_an_empty_scene(connection):
    answer = connection.infer("tiny", inputs(picture()), parameters={"min_score": 1})
    assert answer.as_numpy("boxes").shape == (1, 0, 4)
    assert answer.as_numpy("labels").shape == (1, 0)
    assert answer.as_numpy("counts").tolist() == [0]


def test_chosen_outputs(connection):
    outputs = [triton.InferRequestedOutput(name) for name in ("scores", "boxes")]
    answer = connection.infer("tiny", inputs(picture()), outputs=outputs)
    assert [tensor.name for tensor in answer.get_response().outputs] == ["scores", "boxes"]
    assert answer.as_numpy("boxes").shape == (*answer.as_numpy("scores").shape, 4)


def test_a_bad_image_fails_alone_but_never_unseen(connection, client):
    files = picture(), b"not a picture"
    answer = connection.infer("tiny", inputs(*files))
    assert_same(answer, client.detect(files[0]))
    assert answer.as_numpy("counts")[1] == -1
    assert [error.split(b":")[0] for error in answer.as_numpy("errors")] == [b"", b"not_an_image"]
    with pytest.raises(Refusal, match=r"INVALID_ARGUMENT.*image 1"):
        connection.infer("tiny", inputs(*files), outputs=[triton.InferRequestedOutput("boxes")])
    with pytest.raises(Refusal, match=r"INVALID_ARGUMENT.*image 0"):
        connection.infer("tiny", inputs(files[1]))


def test_a_cut_file_is_marked(connection):
    files = picture(), picture()[:-2000]
    answer = connection.infer("tiny", inputs(*files), parameters={"allow_partial": True})
    assert answer.as_numpy("partial").tolist() == [False, True]


def request(shape=(1,), raw=None, listed=(), name="images", datatype="BYTES", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    tensor["contents"] = {"bytes_contents": listed}
    raw = [struct.pack("<I", len(picture())) + picture()] if raw is None else raw
    return theirs.ModelInferRequest(inputs=[tensor], raw_input_contents=raw, **fields)


def test_files_in_contents_as_kserve_sends_them(stub, client):
    reply = stub.ModelInfer(request(raw=[], listed=[picture()]))
    assert_same(triton.InferResult(reply), client.detect(picture()))


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"name": "input"}, "INVALID_ARGUMENT", "one input, 'images'"),
        ({"datatype": "FP32"}, "INVALID_ARGUMENT", "BYTES or UINT8"),
        ({"datatype": "UINT8"}, "INVALID_ARGUMENT", "says 1 bytes"),
        ({"datatype": "UINT8", "shape": [1, 3, 8, 8]}, "INVALID_ARGUMENT", "HEIGHT, WIDTH, 3"),
        ({"datatype": "UINT8", "shape": [-1, -1], "raw": [b"x"]}, "INVALID_ARGUMENT", "LENGTH"),
        ({"datatype": "UINT8", "shape": [2**40, 0]}, "RESOURCE_EXHAUSTED", "images"),
        ({"shape": []}, "INVALID_ARGUMENT", "[N] or [N, 1]"),
        ({"shape": [-1]}, "INVALID_ARGUMENT", "[N] or [N, 1]"),
        ({"shape": [1, 2]}, "INVALID_ARGUMENT", "[N] or [N, 1]"),
        ({"shape": [2]}, "INVALID_ARGUMENT", "says 2 elements, but it holds 1"),
        ({"raw": [bytes(400_000)]}, "INVALID_ARGUMENT", "holds more"),
        ({"raw": [picture()]}, "INVALID_ARGUMENT", "follows its length"),
        ({"raw": [b"\0\0"]}, "INVALID_ARGUMENT", "follows its length"),
        ({"listed": [b"x"]}, "INVALID_ARGUMENT", "or in bytes_contents"),
        ({"shape": [2**40]}, "RESOURCE_EXHAUSTED", f"limit is {scene.MOST_IMAGES}"),
        ({"raw": [], "listed": [bytes(scene.MOST_BYTES + 1)]}, "RESOURCE_EXHAUSTED", "bytes"),
        ({"model_name": "absent"}, "NOT_FOUND", "tiny"),
        ({"model_version": "2"}, "NOT_FOUND", "the server has"),
        ({"outputs": [{"name": "masks"}]}, "INVALID_ARGUMENT", "there are boxes"),
        (
            {"outputs": [{"name": "boxes", "parameters": {"shared_memory_region": {}}}]},
            "INVALID_ARGUMENT",
            "shared memory",
        ),
        ({"parameters": {"minscore": {"double_param": 1}}}, "INVALID_ARGUMENT", "min_score"),
        ({"parameters": {"min_score": {"bool_param": True}}}, "INVALID_ARGUMENT", "a number"),
        ({"parameters": {"min_score": {}}}, "INVALID_ARGUMENT", "a number"),
        (
            {"parameters": {"labels": {"string_param": "," * 1_100_000}}},
            "RESOURCE_EXHAUSTED",
            "options take",
        ),
        ({"parameters": {"tiles": {"int64_param": 2}}}, "INVALID_ARGUMENT", "2x3"),
        ({"parameters": {"regions": {"int64_param": 2}}}, "INVALID_ARGUMENT", "JSON"),
    ],
)
def test_bad_requests(stub, fields, status, words):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request(**fields))
    assert caught.value.code().name == status
    assert words in caught.value.details()


def test_a_stream_goes_on_after_a_bad_message(connection, client):
    answers = queue.Queue()
    connection.start_stream(lambda result, error: answers.put(error or result))
    for index, model in enumerate(["tiny", "absent", "tiny"]):
        connection.async_stream_infer(model, inputs(picture(index)), request_id=str(index))
    first, second, third = (answers.get(timeout=60) for _ in range(3))
    connection.stop_stream()
    assert_same(first, client.detect(picture(0)))
    assert second.message().startswith("unknown_model: ")
    assert_same(third, client.detect(picture(2)))
    assert third.get_response().id == "2"


def test_each_reply_of_a_stream_says_that_it_is_the_last(stub):
    replies = stub.ModelStreamInfer(iter([request(), request(model_name="absent")]))
    flags = [r.infer_response.parameters["triton_final_response"].bool_param for r in replies]
    assert flags == [True, True]


def test_uint8_files_padded_as_for_dali_and_pixels(connection, stub, client):
    def infer(array):
        tensor = triton.InferInput("images", array.shape, "UINT8").set_data_from_numpy(array)
        return connection.infer("tiny", [tensor])

    files = picture(0, (90, 200)), picture(1), picture(2, kind="PNG"), picture(3, kind="WEBP")
    assert_same(infer(padded(files)), client.detect(files))
    assert_same(infer(padded(files[:1])[0]), client.detect(files[0]))
    cut = infer(padded([files[1], files[1][:-2000]]))
    assert cut.as_numpy("errors")[1].startswith(b"truncated_image")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 60, 80, 3), np.uint8)
    assert_same(infer(pixels), client.detect(list(pixels)))
    listed = request([1, len(files[0])], raw=[], datatype="UINT8")
    listed.inputs[0].contents.uint_contents.extend(files[0])
    assert_same(triton.InferResult(stub.ModelInfer(listed)), client.detect(files[0]))


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_sends_batches(two_models, tmp_path, protocol):
    image = {"b64": base64.b64encode(struct.pack("<I", len(picture())) + picture()).decode()}
    (tmp_path / "data.json").write_text(json.dumps({"data": [{"images": image}]}))
    address = two_models.address if protocol == "grpc" else two_models.http_address
    command = [scene.program("perf_analyzer"), "-m", "tiny", "-b", "8", "-i", protocol]
    command += ["-u", address]
    command += ["--input-data", tmp_path / "data.json", "--request-count", "3"]
    before = scene.metric(two_models, "ssdserve_failed_images_total")
    assert re.search(r"Throughput: [1-9]", subprocess.check_output(command, text=True, timeout=60))
    assert scene.metric(two_models, "ssdserve_failed_images_total") < before + 8


@pytest.mark.parametrize("method", ["ModelInfer", "ModelMetadata"])
def test_a_stranger_is_refused_before_any_message(locked_server, method):
    held = queue.Queue()
    with grpc.insecure_channel(locked_server.address) as channel:
        call = channel.stream_unary(f"/inference.GRPCInferenceService/{method}")
        answer = call.future(iter(held.get, None), timeout=60)
        assert answer.code() == grpc.StatusCode.UNAUTHENTICATED
        held.put(None)


def test_tokens_and_metrics(locked_server):
    headers = {"authorization": f"Bearer {scene.TOKEN}"}
    before = scene.metric(locked_server, "ssdserve_images_total")
    with triton.InferenceServerClient(locked_server.address) as locked:
        assert locked.is_server_live() and locked.is_server_ready()
        for ask in (
            lambda **more: locked.infer("tiny", inputs(*[picture()] * 50), **more),
            lambda **more: locked.is_model_ready("tiny", **more),
            lambda **more: locked.get_model_metadata("tiny", **more),
            lambda **more: locked.get_model_config("tiny", **more),
            locked.get_server_metadata,
            locked.get_model_repository_index,
        ):
            with pytest.raises(Refusal, match="UNAUTHENTICATED"):
                ask()
            assert ask(headers=headers)
        errors = queue.Queue()
        locked.start_stream(lambda result, error: errors.put(error))
        assert "UNAUTHENTICATED" in str(errors.get(timeout=60))
    scene.wait_for(lambda: scene.metric(locked_server, "ssdserve_images_total") >= before + 50)
