"""The Open Inference Protocol (KServe v2), with the extensions that Triton's clients lean on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from ssdserve.errors import DetectError, invalid
from ssdserve.proto import inference_pb2 as pb
from ssdserve.proto.wire import parse
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.kserve import metadata
from ssdserve.server.protocols.kserve.inputs import call_of, check_inputs, images_of
from ssdserve.server.protocols.kserve.outputs import raw_form, response_of, wanted_outputs

SERVICE_NAME = "inference.GRPCInferenceService"

_FINAL = "triton_final_response"  # without it, Triton's callers wait for more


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
            "ModelReady": self._about_model(metadata.model_ready, pb.ReadyResponse),
            "ModelMetadata": self._about_model(metadata.model_metadata, pb.ModelMetadataResponse),
            "ModelConfig": self._about_model(metadata.model_config, _config),
            "ModelInfer": self._methods.unary(self._translate),
            "ModelStreamInfer": self._methods.stream(self._translate_for_stream, _failure),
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
    ) -> tuple[Call, Callable[[Reply], pb.ModelInferResponse]]:
        message = parse(data, pb.ModelInferRequest)
        request.id = message.id
        model = metadata.versioned(self._service, message.model_name, message.model_version)
        metadata.find_model(self._service, model)
        wanted = wanted_outputs((output.name, output.parameters) for output in message.outputs)
        check_inputs(message.inputs)
        images = images_of(message.inputs[0], _data(message), self._service.admission)
        parameters = {
            name: getattr(value, value.WhichOneof("choice") or "string_param")
            for name, value in message.parameters.items()
        }
        call = call_of(images, parameters, model, message.id, timeout)
        return call, partial(_response, request.id, wanted)

    def _translate_for_stream(
        self, data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], Message]]:
        call, respond = self._translate(data, request, timeout)
        return call, lambda reply: _streamed(respond(reply))


def _config(**fields: Any) -> Message:
    return pb.ModelConfigResponse(config=fields)


def _data(message: pb.ModelInferRequest) -> bytes | Sequence[bytes]:
    (tensor,), raw = message.inputs, message.raw_input_contents
    contents = tensor.contents
    if len(raw) > 1 or (raw and (contents.bytes_contents or contents.uint_contents)):
        raise invalid("send the images in one raw_input_contents entry, or in bytes_contents")
    if raw or tensor.datatype == "BYTES":
        return raw[0] if raw else contents.bytes_contents
    try:
        return bytes(contents.uint_contents)
    except ValueError:
        raise invalid("uint_contents must hold numbers to 255") from None


def _response(request_id: str, wanted: list[str], reply: Reply) -> pb.ModelInferResponse:
    fields, tensors = response_of(request_id, wanted, reply)
    # Always raw: tritonclient does not read numbers from `contents`.
    return pb.ModelInferResponse(**fields, raw_output_contents=map(raw_form, tensors))


def _streamed(response: pb.ModelInferResponse, error: str = "") -> Message:
    response.parameters[_FINAL].bool_param = True
    return pb.ModelStreamInferResponse(error_message=error, infer_response=response)


def _failure(request_id: str, error: DetectError) -> Message:
    return _streamed(pb.ModelInferResponse(id=request_id), f"{error.code}: {error.message}")
