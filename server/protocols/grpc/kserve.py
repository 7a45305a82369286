"""The Open Inference Protocol (KServe v2), with the extensions that Triton's clients lean on."""

from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from ssdserve import __version__
from ssdserve.errors import DetectError, ErrorCode, quoted
from ssdserve.proto import inference_pb2 as pb
from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.pool_state import ServedModel
from ssdserve.server.protocols.grpc.kserve_tensors import (
    INPUT,
    OUTPUTS,
    call_of,
    response_of,
    wanted_outputs,
)
from ssdserve.server.protocols.grpc.rpc import Gate, abort
from ssdserve.server.protocols.grpc.wire import parse
from ssdserve.server.protocols.grpc.workarounds import Context

SERVICE_NAME = "inference.GRPCInferenceService"
_PLATFORM = "ssdserve"
_ANY_VERSION = ("", "1")  # Triton numbers versions from 1, and its users' code often says so


class InferenceApi:
    def __init__(self, service: Service, gate: Gate) -> None:
        self._service = service
        self._gate = gate

    def probes(self) -> dict[str, grpc.RpcMethodHandler]:
        """Like the health service, they need no token."""
        return {
            "ServerLive": self._question(self._live, public=True),
            "ServerReady": self._question(self._server_ready, public=True),
        }

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "ServerMetadata": self._question(self._server_metadata),
            "ModelReady": self._question(self._model_ready),
            "ModelMetadata": self._question(self._metadata),
            "ModelConfig": self._question(self._config),
            "RepositoryIndex": self._question(self._index),
            "ModelInfer": grpc.stream_unary_rpc_method_handler(self._infer, None, _serialise),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(
                self._stream, None, _serialise
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def _question(
        self, answer: Callable[[bytes], Message], public: bool = False
    ) -> grpc.RpcMethodHandler:
        """Client-streaming, like a call with images, so that a stranger's bytes are not read."""

        async def handle(_: object, context: Context) -> Message:
            if public:
                return answer(b"")
            await self._gate.authenticate(context)
            data = await self._gate.question(context)
            try:
                return answer(data or b"")
            except DetectError as error:
                await abort(context, error)

        return grpc.stream_unary_rpc_method_handler(handle, None, _serialise)

    @property
    def _ready(self) -> bool:
        return self._service.ready and not self._gate.draining.is_set()

    def _live(self, _: bytes) -> Message:
        return pb.ServerLiveResponse(live=True)

    def _server_ready(self, _: bytes) -> Message:
        return pb.ReadyResponse(ready=self._ready)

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

    async def _infer(self, _: object, context: Context) -> Message:
        try:
            return await self._run(await self._gate.receive(context, _read), context)
        except DetectError as error:
            await abort(context, error)

    async def _stream(self, _: object, context: Context) -> None:
        await self._gate.stream(context, self._answer)

    async def _answer(self, data: bytes, context: Context) -> Message:
        try:
            request = parse(data, pb.ModelInferRequest)
        except DetectError as error:
            return _failure("", self._service.refused(error))
        request_id, running = request.id, self._run(request, context)
        del data, request
        try:
            return pb.ModelStreamInferResponse(infer_response=await running)
        except DetectError as error:
            return _failure(request_id, error)

    async def _run(self, request: pb.ModelInferRequest, context: Context) -> pb.ModelInferResponse:
        try:
            self._model(request.model_name, request.model_version)
            wanted = wanted_outputs(request)
            call = call_of(request, context.time_remaining(), self._service)
        except DetectError as error:
            raise self._service.refused(error, request.id) from None
        del request  # the call has its own copy of the images
        return response_of(call.id, await self._service.detect(call), wanted)


def _read(data: bytes) -> tuple[pb.ModelInferRequest, int]:
    """Counts as one image, since only its bytes are known before the tensor is opened."""
    return parse(data, pb.ModelInferRequest), 1


def _failure(request_id: str, error: DetectError) -> Message:
    return pb.ModelStreamInferResponse(
        error_message=f"{error.code}: {error.message}",
        infer_response=pb.ModelInferResponse(id=request_id),
    )


def _serialise(message: Any) -> bytes:
    return message.SerializeToString()
