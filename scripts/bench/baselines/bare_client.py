"""The least that a Python client can do: threads that send files and leave the replies unread."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

from ssdserve.errors import SetupError
from ssdserve.options import Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_message
from ssdserve.proto.wire import delimited
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.system.malloc import raise_trim_threshold

THREADS, IMAGES = 8, 12
NAME = f"{THREADS} bare threads, each with a channel, {IMAGES} images a call"
_OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def bare_rate(address: str, files: Sequence[bytes], seconds: float) -> float:
    raise_trim_threshold()  # as ours does
    head = pb.DetectRequest(options=options_message(Options(**OPTIONS))).SerializeToString()
    fields = [
        delimited(pb.DetectRequest.IMAGES_FIELD_NUMBER, *body)
        for body in (delimited(pb.Image.ENCODED_FIELD_NUMBER, file) for file in files)
    ]

    def send(first: int) -> float:
        turns = itertools.cycle(fields[first:] + fields[:first])
        with grpc.insecure_channel(address, _OWN_CONNECTION) as channel:
            detect = channel.unary_unary("/ssdserve.v1.Detector/Detect")
            for length in seconds / 3, seconds:  # the first warms up
                calls, started = 0, time.monotonic()
                while (spent := time.monotonic() - started) < length or not calls:
                    images = itertools.chain.from_iterable(itertools.islice(turns, IMAGES))
                    reply = detect(b"".join([head, *images]))
                    calls += 1
        results = pb.DetectResponse.FromString(reply).results
        if sum(result.HasField("detections") for result in results) != IMAGES:
            raise SetupError("the server did not answer the bare client's images")
        return calls * IMAGES / spent

    with ThreadPoolExecutor(THREADS) as threads:
        return sum(threads.map(send, [IMAGES * n % len(files) for n in range(THREADS)]))
