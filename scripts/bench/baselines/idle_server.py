"""A gRPC server that takes the bytes and does nothing: the ceiling for front ends and harness."""

import asyncio
import multiprocessing
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import grpc
import uvloop

from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.system.malloc import keep_freed_memory

_NAME = "nothing"
_KEY_BYTES = 4096


@contextmanager
def idle_server(processes: int) -> Iterator[tuple[str, list[int]]]:
    """Yields the address, which the processes share as the real front ends do, and their ids."""
    context = multiprocessing.get_context("spawn")
    with socket.socket(socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        pipes = [context.Pipe() for _ in range(processes)]
        servers = [context.Process(target=_run, args=(end, address)) for _, end in pipes]
        for server, (_, theirs) in zip(servers, pipes, strict=True):
            server.start()
            theirs.close()
        try:
            for ours, _ in pipes:
                ours.recv()
            yield address, [server.pid or 0 for server in servers]
        finally:
            for server in servers:
                server.kill()
                server.join()


def _run(pipe: Connection, address: str) -> None:
    keep_freed_memory()
    uvloop.run(_serve(pipe, address))


async def _serve(pipe: Connection, address: str) -> None:
    # The harness repeats its requests, so each is parsed only once.
    replies: dict[tuple[int, bytes], bytes] = {}

    async def detect(payload: bytes, _: object) -> bytes:
        key = len(payload), payload[:_KEY_BYTES]
        if key not in replies:
            request = pb.DetectRequest.FromString(payload)
            results = [pb.Result(id=i.id, detections=pb.DetectionList()) for i in request.images]
            reply = pb.DetectResponse(id=request.id, model=_NAME, results=results)
            replies[key] = reply.SerializeToString()
        return replies[key]

    async def detect_stream(payloads: AsyncIterator[bytes], _: object) -> AsyncIterator[bytes]:
        async for payload in payloads:
            yield await detect(payload, None)

    async def list_models(*_: object) -> bytes:
        return pb.ListModelsResponse(models=[pb.Model(name=_NAME)]).SerializeToString()

    handlers = {
        "Detect": grpc.unary_unary_rpc_method_handler(detect),
        "DetectStream": grpc.stream_stream_rpc_method_handler(detect_stream),
        "ListModels": grpc.unary_unary_rpc_method_handler(list_models),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("ssdserve.v1.Detector", handlers)],
        options=[("grpc.max_receive_message_length", -1)],
    )
    server.add_insecure_port(address)
    await server.start()
    pipe.send(None)
    await asyncio.to_thread(pipe.poll, None)  # returns when the parent has gone
    await server.stop(None)
