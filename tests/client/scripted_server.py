"""A real gRPC server that does as a test says. A result's width is the size of what was sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import grpc

from ssdserve.errors import CODE_TRAILER
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto import detector_pb2_grpc


def echo(request, context=None):
    reply = pb.DetectResponse(model="echo", model_version="1")
    for image in request.images:
        reply.results.add(width=len(image.encoded or image.raw.data)).detections.SetInParent()
    return reply


def refuse(context, status, code, text="refused"):
    context.set_trailing_metadata([(CODE_TRAILER, code)])
    context.abort(grpc.StatusCode[status], text)


class _MessageContext:
    """Lets one handler serve both methods: on a stream, a refusal is a reply."""

    def __init__(self, context):
        self._context, self._code = context, None

    def __getattr__(self, name):
        return getattr(self._context, name)

    def set_trailing_metadata(self, metadata):
        self._code = dict(metadata)[CODE_TRAILER]

    def abort(self, status, text):
        raise _Refusal(pb.DetectResponse(error=pb.Error(code=self._code, message=text)))


class _Refusal(Exception):
    pass


class ScriptedServer(detector_pb2_grpc.DetectorServicer):
    """`script` holds the handlers of the next calls; `handler` takes the rest."""

    def __init__(self, port=0, credentials=None, accepts=-1, **limits):
        self.limits = pb.Limits(**limits)
        self.script, self.handler = [], echo
        self.requests, self.peers, self.metadata = [], set(), {}
        self.streams = 0
        self._lock = threading.Lock()
        options = [("grpc.max_receive_message_length", accepts), ("grpc.so_reuseport", 0)]
        self._server = grpc.server(ThreadPoolExecutor(32), options=options)
        detector_pb2_grpc.add_DetectorServicer_to_server(self, self._server)
        if credentials:
            self.port = self._server.add_secure_port(f"127.0.0.1:{port}", credentials)
        else:
            self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{self.port}"
        self._server.start()

    def ListModels(self, request, context):
        return pb.ListModelsResponse(limits=self.limits, device="scripted")

    def Detect(self, request, context):
        with self._lock:
            self.requests.append(request)
            self.peers.add(context.peer())
            self.metadata = dict(context.invocation_metadata())
            handler = self.script.pop(0) if self.script else self.handler
        return handler(request, context)

    def DetectStream(self, requests, context):
        self.streams += 1
        replies = SimpleQueue()

        def read():
            with suppress(grpc.RpcError), ThreadPoolExecutor(8) as threads:
                for request in requests:
                    replies.put(threads.submit(self.Detect, request, _MessageContext(context)))
            replies.put(None)

        threading.Thread(target=read, daemon=True).start()
        for reply in iter(replies.get, None):
            try:
                yield reply.result()
            except _Refusal as refusal:
                yield refusal.args[0]

    def stop(self):
        self._server.stop(0).wait()
