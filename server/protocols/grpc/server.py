"""One front end's gRPC server, with the standard health and reflection services."""

import grpc
from grpc_health.v1 import health

from ssdserve.errors import SetupError
from ssdserve.limits import ENVELOPE_BYTES
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.auth import Tokens
from ssdserve.server.protocols.grpc import kserve
from ssdserve.server.protocols.grpc.backlog import Backlog
from ssdserve.server.protocols.grpc.detector import SERVICE_NAME, detector_handler
from ssdserve.server.protocols.grpc.health import HealthApi
from ssdserve.server.protocols.grpc.reflection import ReflectionApi
from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.grpc.workarounds import MessageReader
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.credentials import Certificates
from ssdserve.server.system.ports import address_of

_IDLE_SECONDS = 300


class GrpcServer:
    def __init__(self, settings: ServerSettings, service: Service, tokens: Tokens) -> None:
        self._settings = settings
        self._renewal: grpc.ServerCertificateConfiguration | None = None
        backlog = Backlog(service.limits)
        self.reader = MessageReader(
            service.limits,
            service.held_bytes,
            settings.pipeline.arriving_bytes,
            30 * settings.read_timeout,
        )
        self._methods = methods = Methods(
            service, tokens, settings.access.client_ca is not None, backlog, self.reader
        )
        self._health = HealthApi([SERVICE_NAME, kserve.SERVICE_NAME], methods)
        inference = kserve.GrpcInferenceApi(service, methods)
        self._server = server = grpc.aio.server(
            handlers=[detector_handler(service, methods), inference.handler()],
            options=_options(settings) + backlog.options,
        )
        backlog.attach(server)
        # A registered method has a line of its own, so no probe waits behind an overload.
        server.add_registered_method_handlers(health.SERVICE_NAME, self._health.probes())
        server.add_registered_method_handlers(kserve.SERVICE_NAME, inference.probes())
        server.add_generic_rpc_handlers(ReflectionApi(methods).handlers())

    def use(self, certificates: Certificates) -> None:
        """For connections to come."""
        self._renewal = grpc.ssl_server_certificate_configuration(
            [(certificates.key, certificates.chain)], certificates.client_ca
        )

    async def start(self) -> None:
        address = address_of(self._settings.host, self._settings.port)
        if self._renewal is None:
            self._server.add_insecure_port(address)
        else:
            mutual = self._settings.access.client_ca is not None
            tls = grpc.dynamic_ssl_server_credentials(self._renewal, self._renew, mutual)
            try:
                self._server.add_secure_port(address, tls)
            except RuntimeError:  # the port is ours, and OpenSSL has taken these files
                raise SetupError("gRPC cannot use this TLS key; give it RSA or P-256") from None
        await self._server.start()

    def set_ready(self, ready: bool) -> None:
        self._health.set_ready(ready)

    async def drain(self) -> None:
        self._health.stop()
        self._methods.draining.set()
        await self._server.stop(self._settings.drain_timeout + 1)  # the caller gives up first

    def _renew(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake. None keeps what it has."""
        renewal, self._renewal = self._renewal, None
        return renewal


def _options(settings: ServerSettings) -> list[tuple[str, int]]:
    most_bytes = settings.pipeline.limits.max_request_bytes + ENVELOPE_BYTES
    options = [
        ("grpc.so_reuseport", 1),  # the supervisor has made sure that the port is ours alone
        ("grpc.max_receive_message_length", min(most_bytes, 2**31 - 1)),
        ("grpc.http2.max_frame_size", 2**24 - 1),
        ("grpc.max_allowed_incoming_connections", settings.max_connections),
        ("grpc.server_handshake_timeout_ms", int(settings.read_timeout * 1e3)),
        ("grpc.max_connection_idle_ms", _IDLE_SECONDS * 1000),  # a client reconnects by itself
        # A camera that loses power never says goodbye; clients may ping as well.
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ]
    if settings.max_connection_age is not None:
        options.append(("grpc.max_connection_age_ms", int(settings.max_connection_age * 1e3)))
    return options
