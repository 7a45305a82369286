"""The `ssdserve.v1.Detector` service."""

import grpc

from ssdserve.errors import DetectError
from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.frontend.call import Call
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.grpc.messages import call_of, error_of, models_of, response_of
from ssdserve.server.protocols.grpc.rpc import Gate, abort
from ssdserve.server.protocols.grpc.wire import Files, read_request
from ssdserve.server.protocols.grpc.workarounds import Context

SERVICE_NAME = "ssdserve.v1.Detector"


class DetectorApi:
    def __init__(self, service: Service, gate: Gate) -> None:
        self._service = service
        self._gate = gate

    def handler(self) -> grpc.GenericRpcHandler:
        serialise = pb.DetectResponse.SerializeToString
        return grpc.method_handlers_generic_handler(
            SERVICE_NAME,
            {
                "Detect": grpc.stream_unary_rpc_method_handler(self._detect, None, serialise),
                "DetectStream": grpc.stream_stream_rpc_method_handler(
                    self._stream, None, serialise
                ),
                "ListModels": grpc.stream_unary_rpc_method_handler(
                    self._list_models, None, pb.ListModelsResponse.SerializeToString
                ),
            },
        )

    async def _detect(self, _: object, context: Context) -> pb.DetectResponse:
        request, files = await self._gate.receive(context, _read_and_count)
        try:
            call = self._call_of(request, files, context)
            del request, files  # the call holds all that is needed
            return response_of(call.id, await self._service.detect(call))
        except DetectError as error:
            await abort(context, error)

    async def _list_models(self, _: object, context: Context) -> pb.ListModelsResponse:
        await self._gate.authenticate(context)
        await self._gate.question(context)
        try:
            return models_of(self._service.info)
        except DetectError as error:
            await abort(context, error)

    async def _stream(self, _: object, context: Context) -> None:
        await self._gate.stream(context, self._answer)

    async def _answer(self, data: bytes, context: Context) -> pb.DetectResponse:
        try:
            request, files = read_request(data)
        except DetectError as error:
            return pb.DetectResponse(error=error_of(self._service.refused(error)))
        request_id = request.id
        try:
            call = self._call_of(request, files, context)
            del data, request, files
            return response_of(request_id, await self._service.detect(call))
        except DetectError as error:
            return pb.DetectResponse(id=request_id, error=error_of(error))

    def _call_of(self, request: pb.DetectRequest, files: Files, context: Context) -> Call:
        try:
            self._service.check_size(len(request.images), 0)  # before an object is made for each
        except DetectError as error:
            raise self._service.refused(error, request.id) from None
        return call_of(request, files, context.time_remaining())


def _read_and_count(data: bytes) -> tuple[tuple[pb.DetectRequest, Files], int]:
    request, files = read_request(data)
    return (request, files), len(request.images)
