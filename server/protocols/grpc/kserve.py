"""The Open Inference Protocol (KServe v2), with the extensions that Triton's clients lean on."""

from collections.abc import Callable
from functools import partial

import grpc
from google.protobuf.message import Message

from ssdserve import __version__
from ssdserve.errors import DetectError, ErrorCode, quoted
from ssdserve.proto import inference_pb2 as pb
from ssdserve.proto.wire import parse
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.ipc.pool_state import ServedModel
from ssdserve.server.protocols.grpc.kserve_tensors import (
    INPUT,
    OUTPUTS,
    call_of,
    response_of,
    wanted_outputs,
)
from ssdserve.server.protocols.grpc.rpc import Methods

SERVICE_NAME = "inference.GRPCInferenceService"
_PLATFORM = "ssdserve"
_ANY_VERSION = ("", "1")  # Triton numbers versions from 1, and its users' code often says so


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
            "ModelReady": question(self._model_ready),
            "ModelMetadata": question(self._metadata),
            "ModelConfig": question(self._config),
            "RepositoryIndex": question(self._index),
            "ModelInfer": self._methods.unary(self._translate),
            "ModelStreamInfer": self._methods.stream(self._translate_for_stream, _failure),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)

    @property
    def _ready(self) -> bool:
        return self._service.ready and not self._methods.draining.is_set()

    async def _live(self, *_: object) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def _server_ready(self, *_: object) -> bytes:
        return pb.ReadyResponse(ready=self._ready).SerializeToString()

    def _server_metadata(self, _: bytes) -> Message:
        extensions = ["model_configuration", "parameters"]
        return pb.ServerMetadataResponse(name=_PLATFORM, version=__version__, extensions=extensions)

    def _model_ready(self, data: bytes) -> Message:
        request = parse(data, pb.ModelRequest)
        try:
            self._model(request.name, request.version)
        except DetectError:
            return pb.ReadyResponse(ready=False)
        return pb.ReadyResponse(ready=self._ready)

    def _metadata(self, data: bytes) -> Message:
        request = parse(data, pb.ModelRequest)
        model = self._model(request.name, request.version)
        response = pb.ModelMetadataResponse(
            name=model.manifest.name, versions=[model.version], platform=_PLATFORM
        )
        response.inputs.add(name=INPUT, datatype="BYTES", shape=[-1])
        for name, (datatype, shape) in OUTPUTS.items():
            response.outputs.add(name=name, datatype=datatype, shape=shape)
        return response

    def _config(self, data: bytes) -> Message:
        request = parse(data, pb.ModelRequest)
        model = self._model(request.name, request.version)
        config = pb.ModelConfigResponse.Config(name=model.manifest.name, platform=_PLATFORM)
        config.input.add(name=INPUT, data_type="TYPE_STRING", dims=[-1])
        for name, (datatype, shape) in OUTPUTS.items():
            kind = "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
            config.output.add(name=name, data_type=kind, dims=shape)
        return pb.ModelConfigResponse(config=config)

    def _index(self, _: bytes) -> Message:
        response = pb.RepositoryIndexResponse()
        state = "READY" if self._ready else "UNAVAILABLE"
        for model in self._service.info.models:
            response.models.add(name=model.name, version=model.version, state=state)
        return response

    def _model(self, name: str, version: str) -> ServedModel:
        model = self._service.pools.current.planner(name).model
        if version not in (*_ANY_VERSION, model.version):
            raise DetectError(
                ErrorCode.UNKNOWN_MODEL,
                f"{model.manifest.name} is at version {model.version}, not {quoted(version)}",
            )
        return model

    def _translate(
        self, data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], pb.ModelInferResponse]]:
        message = parse(data, pb.ModelInferRequest)
        request.id = message.id
        self._model(message.model_name, message.model_version)
        respond = partial(response_of, request.id, wanted=wanted_outputs(message))
        return call_of(message, timeout, self._service), respond

    def _translate_for_stream(
        self, data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], Message]]:
        call, respond = self._translate(data, request, timeout)
        return call, lambda reply: pb.ModelStreamInferResponse(infer_response=respond(reply))


def _failure(request_id: str, error: DetectError) -> Message:
    return pb.ModelStreamInferResponse(
        error_message=f"{error.code}: {error.message}",
        infer_response=pb.ModelInferResponse(id=request_id),
    )
