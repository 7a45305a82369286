"""The Open Inference Protocol (KServe v2), with the extensions that Triton's clients lean on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import grpc
from google.protobuf.message import Message

from ssdserve.errors import DetectError, invalid
from ssdserve.proto import inference_pb2 as pb
from ssdserve.proto.wire import DELIMITED, delimited, field_head, parse
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.grpc.requests import fields_of, tags_of
from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.kserve import metadata
from ssdserve.server.protocols.kserve.inputs import call_of, check_request, images_of
from ssdserve.server.protocols.kserve.outputs import Outputs, described, wanted_outputs

SERVICE_NAME = "inference.GRPCInferenceService"

# Without this parameter, Triton's callers wait for more replies to a request on a stream.
_FINAL = {"triton_final_response": pb.Parameter(bool_param=True)}
_FINAL_BYTES = pb.ModelInferResponse(parameters=_FINAL).SerializeToString()
_REQUEST = tags_of(pb.ModelInferRequest)
_REPEATED, _MOST_REPEATS = ("parameters", "inputs", "outputs"), 32
_RAW_TAG = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | DELIMITED


class InferenceApi:
    def __init__(self, service: Service, methods: Methods) -> None:
        self._service = service
        self._methods = methods

    def probes(self) -> dict[str, grpc.RpcMethodHandler]:
        """Like the health service, they need no token."""
        return {
            "ServerLive": grpc.stream_unary_rpc_method_handler(self._live),
            "ServerReady": grpc.stream_unary_rpc_method_handler(self._server_ready),
        }

    def handler(self) -> grpc.GenericRpcHandler:
        question = self._methods.question
        handlers = {
            "ServerMetadata": question(self._server_metadata),
            "RepositoryIndex": question(self._index),
            "ModelReady": self._about_model(metadata.model_ready, _ready),
            "ModelMetadata": self._about_model(metadata.model_metadata, pb.ModelMetadataResponse),
            "ModelConfig": self._about_model(metadata.model_config, _config),
            "ModelInfer": self._methods.unary(f"{SERVICE_NAME}/ModelInfer", self._translate),
            "ModelStreamInfer": self._methods.stream(
                f"{SERVICE_NAME}/ModelStreamInfer", self._translate_for_stream, _failure
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    async def _live(self, *_: object) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def _server_ready(self, *_: object) -> bytes:
        ready = self._service.ready and not self._methods.draining.is_set()
        return pb.ReadyResponse(ready=ready).SerializeToString()

    def _server_metadata(self, _: bytes) -> Message:
        return pb.ServerMetadataResponse(**metadata.server_metadata(self._service))

    def _index(self, _: bytes) -> Message:
        return pb.RepositoryIndexResponse(models=metadata.repository_index(self._service))

    def _about_model(
        self, ask: Callable[..., dict[str, Any]], message: Callable[..., Message]
    ) -> grpc.RpcMethodHandler:
        def answer(data: bytes) -> Message:
            request = parse(data, pb.ModelRequest)
            return message(**ask(self._service, request.name, request.version))

        return self._methods.question(answer)

    def _translate(
        self, data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], bytes]]:
        message, raw = _split(data)
        request.id = message.id
        model = metadata.versioned(self._service, message.model_name, message.model_version)
        metadata.find_model(self._service, model)
        check_request(message)
        wanted = wanted_outputs((output.name, output.parameters) for output in message.outputs)
        images = images_of(message.inputs[0], _data(message, raw), self._service.admission)
        parameters = {
            name: getattr(value, value.WhichOneof("choice") or "string_param")
            for name, value in message.parameters.items()
        }
        call = call_of(images, parameters, model, message.id, timeout)
        return call, partial(_response, request.id, wanted)

    def _translate_for_stream(
        self, data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], bytes]]:
        call, respond = self._translate(data, request, timeout)
        return call, lambda reply: _streamed(respond(reply))


def _ready(name: str, ready: bool) -> Message:
    return pb.ReadyResponse(ready=ready)  # only the REST form has the name


def _config(**fields: Any) -> Message:
    return pb.ModelConfigResponse(config=fields)


def _split(data: bytes) -> tuple[pb.ModelInferRequest, list[memoryview]]:
    """The message and its raw tensors. As a rule there is one, at the end, and it is not copied."""
    with suppress(LookupError, DetectError):
        fields = fields_of(memoryview(data), _REQUEST, _REPEATED, _MOST_REPEATS)
        raw = fields["raw_input_contents"]
        head = field_head(_RAW_TAG, len(raw))
        rest = len(data) - len(head) - len(raw)
        # Only the tensor counts towards the queue's limit, though its view keeps all of `data`.
        if rest < len(raw) and data.startswith(head, rest):
            message = parse(data[:rest], pb.ModelInferRequest)
            if not message.raw_input_contents:  # or else the tensor was not the last field
                return message, [raw]
    message = parse(data, pb.ModelInferRequest)
    return message, [memoryview(raw) for raw in message.raw_input_contents[:2]]


def _data(message: pb.ModelInferRequest, raw: list[memoryview]) -> memoryview | Sequence[bytes]:
    (tensor,) = message.inputs
    contents = tensor.contents
    if len(raw) > 1 or (raw and (contents.bytes_contents or contents.uint_contents)):
        raise invalid("send the images in one raw_input_contents entry, or in bytes_contents")
    if raw or tensor.datatype == "BYTES":
        return raw[0] if raw else contents.bytes_contents
    try:
        return memoryview(bytes(contents.uint_contents))
    except ValueError:
        raise invalid("uint_contents must hold numbers to 255") from None


def _response(request_id: str, wanted: tuple[str, ...], reply: Reply) -> bytes:
    """The tensors are always raw, because tritonclient does not read numbers from `contents`."""
    outputs, model = Outputs(reply.results, wanted), reply.model
    response = pb.ModelInferResponse(
        model_name=model.manifest.name,
        model_version=model.version,
        id=request_id,
        raw_output_contents=outputs.raw(),
    )
    return _described(*outputs.shape) + response.SerializeToString()


@lru_cache(maxsize=1024)
def _described(*shape: Any) -> bytes:
    return pb.ModelInferResponse(outputs=described(*shape)).SerializeToString()


def _streamed(response: bytes) -> bytes:
    number = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return b"".join(delimited(number, response, _FINAL_BYTES))


def _failure(request_id: str, error: DetectError) -> Message:
    return pb.ModelStreamInferResponse(
        error_message=f"{error.code}: {error.message}",
        infer_response=pb.ModelInferResponse(id=request_id, parameters=_FINAL),
    )
