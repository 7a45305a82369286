"""The standard health service. It needs no token.

grpcio's own servicer never ends a Watch, which would hold every drain to its time limit.
"""

import asyncio
from collections.abc import Iterable

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from ssdserve.server.grpc_gate import Context

_LIVENESS = "liveness"  # SERVING whenever the front end answers at all


class HealthApi(HealthServicer):
    def __init__(self, services: Iterable[str]) -> None:
        self._services = {"", *services}
        self._ready = self._stopping = False
        self._changed = asyncio.Event()

    def set_ready(self, ready: bool) -> None:
        self._ready = ready
        self._changed.set()
        self._changed = asyncio.Event()

    def stop(self) -> None:
        self._stopping = True
        self.set_ready(False)

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if (status := self._status(request.service)) == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return HealthCheckResponse(status=status)

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        told = None
        while True:
            if (status := self._status(request.service)) != told:
                await context.write(HealthCheckResponse(status=(told := status)))
            elif self._stopping:
                return
            else:
                await self._changed.wait()

    def _status(self, name: str) -> int:
        if name == _LIVENESS or (name in self._services and self._ready and not self._stopping):
            return HealthCheckResponse.SERVING
        known = name in self._services
        return HealthCheckResponse.NOT_SERVING if known else HealthCheckResponse.SERVICE_UNKNOWN
