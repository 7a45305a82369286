"""The `ssdserve.v1.Detector` service."""

from collections.abc import Callable
from functools import partial

import grpc

from ssdserve.errors import DetectError
from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.grpc.messages import call_of, models_of
from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.grpc.wire import error_of, read_request, response_of

SERVICE_NAME = "ssdserve.v1.Detector"


def detector_handler(service: Service, methods: Methods) -> grpc.GenericRpcHandler:
    def translate(
        data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], bytes]]:
        message, files, with_options = read_request(data)
        request.id = message.id
        service.admission.check_size(len(message.images), 0)  # before an object is made for each
        return call_of(message, timeout, files, with_options), partial(response_of, request.id)

    handlers = {
        "Detect": methods.unary(translate),
        "DetectStream": methods.stream(translate, _failure),
        "ListModels": methods.question(lambda _: models_of(service.info)),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)


def _failure(request_id: str, error: DetectError) -> pb.DetectResponse:
    return pb.DetectResponse(id=request_id, error=error_of(error))
