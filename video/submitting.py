"""Sends a group of frames to their detectors: one `submit` for each model."""

from concurrent.futures import Future
from typing import Any

from ssdserve.errors import DetectError
from ssdserve.inputs import Image
from ssdserve.results import ResultBatch
from ssdserve.system.threads import settle
from ssdserve.video.pictures import nvdec
from ssdserve.video.sources.reader import FrameArrival
from ssdserve.video.watch import ModelRoute

# For each model, the ids of its images and their results.
Submitted = dict[ModelRoute, tuple[list[str], Future[ResultBatch]]]


def submit_group(options: dict[str, Any], arrivals: list[FrameArrival]) -> Future[Submitted]:
    """The future is done when every model has answered. Arrivals that are errors are left out."""
    by_route: dict[ModelRoute, list[FrameArrival]] = {}
    for arrival in arrivals:
        if arrival.serial:
            arrival.owner.reader.sent.set()
        if not isinstance(arrival.picture, DetectError):
            by_route.setdefault(arrival.owner.route, []).append(arrival)
    parts = {route: _submit(route, members, options) for route, members in by_route.items()}
    futures = [future for _, future in parts.values()]
    whole: Future[Submitted] = Future()

    def finish(_: object) -> None:
        if all(future.done() for future in futures):
            settle(whole, parts)

    for future in futures:
        future.add_done_callback(finish)
        whole.add_done_callback(lambda _, future=future: future.cancel())  # type: ignore[misc]
    finish(None)
    return whole


def _submit(
    route: ModelRoute, arrivals: list[FrameArrival], options: dict[str, Any]
) -> tuple[list[str], Future[ResultBatch]]:
    with nvdec.default_stream(route.gpu):
        if on_device := [a for a in arrivals if isinstance(a.picture, nvdec.NvdecFrame)]:
            converted = nvdec.to_rgb([arrival.picture for arrival in on_device])
            for arrival, rgb in zip(on_device, converted, strict=True):
                arrival.owner.reader.spent.append(arrival.picture)
                arrival.picture = rgb
        images = [Image(a.picture, a.owner.camera.name, a.owner.own_options) for a in arrivals]
        try:
            future = route.detector.submit(images, route.model, **options)
        except DetectError as error:
            settle(future := Future(), error)
    return [image.id for image in images], future
