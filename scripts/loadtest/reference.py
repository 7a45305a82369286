"""Asks the server about each photo before the load starts."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from ssdserve.calls.batching import ImageBatch
from ssdserve.calls.sources import content_of
from ssdserve.client import messages
from ssdserve.client.connection import addresses_of
from ssdserve.errors import DetectError, SetupError
from ssdserve.options import Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from ssdserve.proto.options import options_message
from ssdserve.scripts.loadtest.checks import KnownAnswers
from ssdserve.scripts.loadtest.plan import Endpoint

_AT_ONCE = 4


def take_reference(
    target: Endpoint, photos: Sequence[Path], warn: Callable[[str], None]
) -> KnownAnswers:
    """Photos that the server cannot read are left out, each with a warning."""
    asked = options_message(Options.of(target.options))
    template = pb.DetectRequest(model=target.model, options=asked).SerializeToString()
    address = addresses_of(target.address)[0]
    settings = {"metadata": target.security.metadata, "timeout": target.timeout}

    def ask(photo: Path) -> pb.DetectResponse:
        try:
            images = ImageBatch([content_of(photo, info.limits.max_image_bytes)])
        except DetectError as error:
            return pb.DetectResponse(results=[pb.Result(error=pb.Error(message=str(error)))])
        request = pb.DetectRequest.FromString(messages.request_for(template, images, [0]))
        return stub.Detect(request, **settings)

    with target.security.channel(address) as channel, ThreadPoolExecutor(_AT_ONCE) as threads:
        stub = DetectorStub(channel)
        try:
            info = messages.info_of(stub.ListModels(pb.ListModelsRequest(), **settings))
            replies = list(threads.map(ask, photos))
        except grpc.RpcError as failure:
            raise messages.error_of_call(failure, address) from None

    usable: list[tuple[Path, pb.DetectResponse]] = []
    for photo, reply in zip(photos, replies, strict=True):
        if reply.results[0].HasField("detections"):
            reply.results[0].id = str(len(usable))
            usable.append((photo, reply))
        else:
            warn(f"leaving out {photo}: {reply.results[0].error.message}")
    if not usable:
        raise SetupError("the server could read none of the photos")
    first = usable[0][1]
    defaults = next(model.defaults for model in info.models if model.name == first.model)
    options = Options.of(target.options).over(defaults)
    return KnownAnswers(
        photos=tuple(photo for photo, _ in usable),
        results=tuple(reply.results[0].SerializeToString() for _, reply in usable),
        template=template,
        model=first.model,
        model_version=first.model_version,
        device=info.device,
        min_score=max([options.min_score or 0.0, *dict(options.label_min_scores or ()).values()]),
        iou_threshold=options.iou_threshold or 0.0,
        max_detections=options.max_detections or info.limits.max_detections,
        across_classes=options.nms != "per_class",
    )
