"""The `ssdserve.v1.Detector` service."""

from collections.abc import Callable
from functools import partial

import grpc

from ssdserve.server.frontend.call import Call, Reply
from ssdserve.server.frontend.service import Request, Service
from ssdserve.server.protocols.grpc.replies import failure_of, models_of, response_of
from ssdserve.server.protocols.grpc.requests import call_of
from ssdserve.server.protocols.grpc.rpc import Methods

SERVICE_NAME = "ssdserve.v1.Detector"


def detector_handler(service: Service, methods: Methods) -> grpc.GenericRpcHandler:
    def translate(
        data: bytes, request: Request, timeout: float | None
    ) -> tuple[Call, Callable[[Reply], bytes]]:
        call, packed = call_of(data, request, timeout, service.admission)
        return call, partial(response_of, call.id, packed)

    handlers = {
        "Detect": methods.unary(f"{SERVICE_NAME}/Detect", translate),
        "DetectStream": methods.stream(f"{SERVICE_NAME}/DetectStream", translate, failure_of),
        "ListModels": methods.question(lambda _: models_of(service.info)),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
