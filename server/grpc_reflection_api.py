"""The standard reflection service, reading through our gate. It needs no token."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from grpc_reflection.v1alpha.reflection import aio

from ssdserve.server.grpc_gate import Gate
from ssdserve.server.grpc_reader import Context


class ReflectionApi(aio.ReflectionServicer):
    def __init__(self, services: Iterable[str], gate: Gate) -> None:
        super().__init__(services)
        self._gate = gate

    async def ServerReflectionInfo(self, _: object, context: Context) -> AsyncIterator[Any]:
        async for response in super().ServerReflectionInfo(self._requests(context), context):
            yield response

    async def _requests(self, context: Context) -> AsyncIterator[Any]:
        while (request := await self._gate.question(context)) is not None:
            yield request
