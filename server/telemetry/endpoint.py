"""The metrics port. Its connections are few and brief, to spare the supervisor's descriptors."""

import socket
import socketserver
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from ssdserve.errors import SetupError
from ssdserve.server.settings import ServerSettings
from ssdserve.server.system.origins import foreign_caller
from ssdserve.server.system.ports import address_of

_MOST_CONNECTIONS = 32


def serve_metrics(registry: CollectorRegistry, settings: ServerSettings, port: int) -> int:
    """Serves on background threads, and returns the port."""
    try:
        server = _Server(registry, settings, port)
    except OSError as error:
        address = address_of(settings.host, port)
        raise SetupError(f"cannot listen on {address}: {error.strerror}") from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address[1]


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 4096

    def __init__(self, registry: CollectorRegistry, settings: ServerSettings, port: int) -> None:
        self.settings = settings
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        self._opened: dict[socket.socket, float] = {}  # oldest first
        super().__init__((settings.host, port), _Handler.factory(registry))

    def process_request(self, request: Any, client_address: Any) -> None:
        self._opened[request] = time.monotonic()
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        """Closes old connections. It is called after each new one, and twice a second."""
        overdue = time.monotonic() - self.settings.read_timeout
        self._opened = {each: since for each, since in self._opened.items() if each.fileno() >= 0}
        for connection, since in list(self._opened.items()):
            if since < overdue or len(self._opened) > _MOST_CONNECTIONS:
                del self._opened[connection]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Handler(MetricsHandler):
    server: _Server

    def handle(self) -> None:
        with suppress(OSError):  # the caller has gone
            super().handle()

    def do_GET(self) -> None:
        settings, host = self.server.settings, self.headers["Host"]
        cause = foreign_caller(host, None, settings.host, settings.access.hosts)
        if cause and not settings.access.has_tokens:
            self.send_error(HTTPStatus.FORBIDDEN, explain=cause)
        else:
            super().do_GET()
