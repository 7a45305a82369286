"""The standard health service. It needs no token.

grpcio's own health servicer never ends a Watch, which would hold every drain to its time limit.
"""

import asyncio
from collections.abc import Iterable

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.grpc.workarounds import Context

_LIVENESS = "liveness"  # SERVING whenever the front end answers at all


class HealthApi:
    def __init__(self, services: Iterable[str], methods: Methods) -> None:
        self._methods = methods
        self._services = {"", *services}
        self._ready = self._stopping = False
        self._changed = asyncio.Event()

    def probes(self) -> dict[str, grpc.RpcMethodHandler]:
        codecs = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        return {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, *codecs),
        }

    def set_ready(self, ready: bool) -> None:
        self._ready = ready
        self._changed.set()
        self._changed = asyncio.Event()

    def stop(self) -> None:
        self._stopping = True
        self.set_ready(False)

    async def _check(self, _: object, context: Context) -> HealthCheckResponse:
        request = await self._methods.read(context) or HealthCheckRequest()
        if (status := self._status(request.service)) == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return HealthCheckResponse(status=status)

    async def _watch(self, _: object, context: Context) -> None:
        request = await self._methods.read(context) or HealthCheckRequest()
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
