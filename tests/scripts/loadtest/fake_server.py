"""A real gRPC server whose delays and faults are known."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from ssdserve.errors import CODE_TRAILER
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto import detector_pb2_grpc as rpc


class FakeDetector(rpc.DetectorServicer):
    """`under_load(reply, number, context)` may delay or spoil each reply after the reference."""

    def __init__(self, under_load=None, token=None):
        self.under_load, self.token = under_load, token
        self.peers, self.arrivals, self.streams = set(), [], 0
        self.one_at_a_time = threading.Lock()

    def ListModels(self, request, context):
        defaults = pb.Options(min_score=0.3, iou_threshold=0.6, max_detections=10)
        return pb.ListModelsResponse(
            models=[pb.Model(name="fake", defaults=defaults)], device="[x]"
        )

    def Detect(self, request, context):
        given = dict(context.invocation_metadata()).get("authorization")
        if self.token and given != f"Bearer {self.token}":
            refuse(context, grpc.StatusCode.UNAUTHENTICATED, "unauthenticated")
        timing = pb.Timing(queue_ms=2, total_ms=3 + time.monotonic() % 1e-3)
        results = [_result(image) for image in request.images]
        reply = pb.DetectResponse(id=request.id, model="fake", results=results, timing=timing)
        if request.id:
            with self.one_at_a_time:
                self.peers.add(context.peer())
                self.arrivals.append(time.monotonic())
                if self.under_load:
                    self.under_load(reply, len(self.arrivals), context)
        return reply

    def DetectStream(self, requests, context):
        self.streams += 1
        return (self.Detect(request, context) for request in requests)


def refuse(context, status, code):
    context.set_trailing_metadata([(CODE_TRAILER, code)])
    context.abort(status, code)


def _result(image):
    if not image.encoded:
        return pb.Result(id=image.id, error=pb.Error(code="empty_image", message="it is empty"))
    left = 100 * image.encoded[0]
    found = pb.Detection(label="cat", score=0.9, box=pb.Box(x1=left, x2=left + 50, y2=50))
    return pb.Result(id=image.id, width=640, detections=pb.DetectionList(detections=[found]))


@contextmanager
def serving(detector, credentials=None):
    server = grpc.server(ThreadPoolExecutor(16))
    rpc.add_DetectorServicer_to_server(detector, server)
    if credentials:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
