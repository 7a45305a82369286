"""One front end's gRPC server, with the standard health and reflection services."""

import asyncio
import logging

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ssdserve.server.grpc_api import SERVICE_NAME, DetectorApi
from ssdserve.server.grpc_backlog import Backlog
from ssdserve.server.grpc_gate import Gate
from ssdserve.server.grpc_health_api import HealthApi
from ssdserve.server.inference_api import InferenceApi
from ssdserve.server.ports import address_of
from ssdserve.server.service import Service
from ssdserve.server.settings import Access, ServerSettings

_ENVELOPE_BYTES = 1 << 20  # ids and options; the request limit itself counts only images

# gRPC logs a traceback when it cannot answer a call that it has itself just ended.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda r: not (r.exc_info and isinstance(r.exc_info[1], grpc.aio.InternalError))
)


class GrpcServer:
    def __init__(self, settings: ServerSettings, service: Service) -> None:
        self._settings = settings
        self._draining = asyncio.Event()
        self._health = HealthApi([SERVICE_NAME])
        backlog = Backlog(service.limits)
        gate = Gate(service, settings.access, backlog)
        handlers = [
            api(service, gate, self._draining).handler() for api in (DetectorApi, InferenceApi)
        ]
        options = _options(settings) + backlog.options
        self._server = grpc.aio.server(handlers=handlers, options=options)
        backlog.attach(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def start(self) -> None:
        address, access = (
            address_of(self._settings.host, self._settings.port),
            self._settings.access,
        )
        if access.certificate is None:
            self._server.add_insecure_port(address)
        else:
            self._server.add_secure_port(address, _credentials(access))
        await self._server.start()

    def set_ready(self, ready: bool) -> None:
        self._health.set_ready(ready)

    async def drain(self) -> None:
        self._health.stop()
        self._draining.set()
        await self._server.stop(self._settings.drain_timeout)


def _credentials(access: Access) -> grpc.ServerCredentials:
    key, certificate, client_ca = (
        path and path.read_bytes() for path in (access.key, access.certificate, access.client_ca)
    )
    return grpc.ssl_server_credentials([(key, certificate)], client_ca, client_ca is not None)


def _options(settings: ServerSettings) -> list[tuple[str, int]]:
    most_bytes = settings.pipeline.limits.max_request_bytes + _ENVELOPE_BYTES
    options = [
        ("grpc.so_reuseport", 1),  # the supervisor has made sure that the port is ours alone
        ("grpc.max_receive_message_length", min(most_bytes, 2**31 - 1)),
        ("grpc.http2.max_frame_size", 2**24 - 1),
        # A camera that loses power never says goodbye; clients may ping as well.
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ]
    if settings.max_connection_age is not None:
        options.append(("grpc.max_connection_age_ms", int(settings.max_connection_age * 1e3)))
    return options
