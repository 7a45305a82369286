"""The standard reflection service, in both of its versions. It needs no token."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf import text_format
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2 as pb
from grpc_reflection.v1alpha.reflection import aio

from ssdserve.proto import detector_pb2, inference_pb2
from ssdserve.server.protocols.grpc.rpc import Methods
from ssdserve.server.protocols.grpc.workarounds import Context

# Each file, and the package that it is served as. grpcio has no v1, which differs only in name.
_FILES = (
    (detector_pb2.DESCRIPTOR, "ssdserve.v1"),
    (inference_pb2.DESCRIPTOR, "inference"),
    (health_pb2.DESCRIPTOR, "grpc.health.v1"),
    (pb.DESCRIPTOR, "grpc.reflection.v1"),
    (pb.DESCRIPTOR, "grpc.reflection.v1alpha"),
)


class ReflectionApi(aio.ReflectionServicer):
    def __init__(self, methods: Methods) -> None:
        pool, self._names = DescriptorPool(), []
        for file, package in _FILES:
            pool.Add(_renamed(file, package))
            self._names += [f"{package}.{service}" for service in file.services_by_name]
        super().__init__(self._names, pool)
        self._methods = methods

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        method = grpc.stream_stream_rpc_method_handler(
            self._answer,
            pb.ServerReflectionRequest.FromString,
            pb.ServerReflectionResponse.SerializeToString,
        )
        return [
            grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": method})
            for name in self._names
            if name.endswith(".ServerReflection")
        ]

    async def _answer(self, _: object, context: Context) -> AsyncIterator[Any]:
        async for response in self.ServerReflectionInfo(self._requests(context), context):
            yield response

    async def _requests(self, context: Context) -> AsyncIterator[Any]:
        while (request := await self._methods.read(context)) is not None:
            yield request


def _renamed(file: FileDescriptor, package: str) -> FileDescriptorProto:
    copy = FileDescriptorProto.FromString(file.serialized_pb)
    copy.name, copy.package = f"{package}/{file.name.rpartition('/')[2]}", package
    text = str(copy).replace(f'".{file.package}.', f'".{package}.')  # the names of its types
    return text_format.Parse(text, FileDescriptorProto())
