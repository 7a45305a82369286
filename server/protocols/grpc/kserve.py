"""The Open Inference Protocol (KServe v2), with the extensions that Triton's clients lean on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from ssdserve.errors import DetectError, invalid
from ssdserve.proto import inference_pb2 as pb
from ssdserve.proto.wire import DELIMITED, delimited, parse, varint
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.kserve import metadata
from ssdserve.server.protocols.kserve.inputs import (
    Parameters,
    call_of,
    check_request,
    images_of,
    parameters_of,
)
from ssdserve.server.protocols.kserve.outputs import Outputs, described, wanted_outputs

SERVICE_NAME = "inference.GRPCInferenceService"

# Without this parameter, Triton's callers wait for more replies to a request on a stream.
_FINAL = {"triton_final_response": pb.Parameter(bool_param=True)}
_FINAL_BYTES = pb.ModelInferResponse(parameters=_FINAL).SerializeToString()
_MOST_HEAD_BYTES = 2048
_ID_TAG = pb.ModelInferRequest.ID_FIELD_NUMBER << 3 | DELIMITED
_RAW_TAG = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | DELIMITED


class GrpcInferenceApi:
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
        content: memoryview | Sequence[bytes]
        if parts := _split(data):
            head, request.id, content = parts
            terms = _known_terms(head)
        else:
            message = parse(data, pb.ModelInferRequest)
            request.id = message.id
            terms, content = _terms_of(message), _content(message)
        model = metadata.versioned(self._service, terms.model, terms.version)
        images = images_of(terms.datatype, terms.shape, content, self._service.admission)
        call = call_of(images, terms.parameters, model, request.id, timeout)
        return call, partial(_response, request.id, terms.wanted)

    def _translate_for_stream(
        self, data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], bytes]]:
        call, respond = self._translate(data, request, timeout)
        return call, lambda reply: _streamed(respond(reply))


def _ready(name: str, ready: bool) -> Message:
    return pb.ReadyResponse(ready=ready)  # only the REST form has the name


def _config(**fields: Any) -> Message:
    return pb.ModelConfigResponse(config=fields)


class _Terms(NamedTuple):
    """All of a request but its id and its images."""

    model: str
    version: str
    datatype: str
    shape: list[int]
    wanted: tuple[str, ...]
    parameters: Parameters


def _terms_of(message: pb.ModelInferRequest) -> _Terms:
    check_request(message)
    (tensor,) = message.inputs
    wanted = wanted_outputs((output.name, output.parameters) for output in message.outputs)
    given = {
        name: getattr(value, value.WhichOneof("choice") or "string_param")
        for name, value in message.parameters.items()
    }
    model = message.model_name, message.model_version
    return _Terms(*model, tensor.datatype, tensor.shape[:5], wanted, parameters_of(given))


@lru_cache(maxsize=256)
def _known_terms(head: bytes) -> _Terms:
    """Callers repeat them."""
    terms = _terms_of(message := parse(head, pb.ModelInferRequest))
    _check_one_form(message, raws=1)
    return terms


def _split(data: bytes) -> tuple[bytes, str, memoryview] | None:
    """For a request that ends in its one raw tensor, as Triton's clients write it: the fields
    before that, without the id; the id; and the tensor, which is not copied."""
    head, id_, at = b"", b"", 0
    while at < min(len(data), _MOST_HEAD_BYTES) and (tag := data[at]) & 0x87 == DELIMITED:
        length, start = varint(data, at + 1)
        if tag == _RAW_TAG:
            with suppress(UnicodeDecodeError):
                if start + length == len(data):
                    return head, id_.decode(), memoryview(data)[start:]
            break
        if (end := start + length) > _MOST_HEAD_BYTES:
            break
        if tag == _ID_TAG:
            id_ = data[start:end]
        else:
            head += data[at:end]
        at = end
    return None


def _check_one_form(message: pb.ModelInferRequest, raws: int) -> None:
    contents = message.inputs[0].contents
    if raws > 1 or (raws and (contents.bytes_contents or contents.uint_contents)):
        raise invalid("send the images in one raw_input_contents entry, or in bytes_contents")


def _content(message: pb.ModelInferRequest) -> memoryview | Sequence[bytes]:
    _check_one_form(message, len(raw := message.raw_input_contents))
    (tensor,) = message.inputs
    contents = tensor.contents
    if raw or tensor.datatype == "BYTES":
        return memoryview(raw[0]) if raw else contents.bytes_contents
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
