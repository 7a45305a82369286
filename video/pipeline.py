"""Frames of many sources through one `Detector` or `Client`, a batch at a time."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ssdserve.errors import DetectError, ErrorCode, SetupError, invalid
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import NO_OPTIONS, Options, number
from ssdserve.results import ResultBatch
from ssdserve.video.cameras import Camera, Cameras, named_cameras
from ssdserve.video.frames import Frame
from ssdserve.video.mailbox import Mailbox
from ssdserve.video.tracking import TRACK_SCORE, Tracker

if TYPE_CHECKING:
    from ssdserve.client.sync import Client
    from ssdserve.server.detector import Detector
    from ssdserve.video.reader import Arrival

_LEAVING_SECONDS = 2.0  # a reader that waits on a silent camera is left to time out alone
_BLANK = RawPixels(bytes(256 * 256), 256, 256, "grey")


def detect_video(
    detector: "Detector | Client",
    sources: Cameras,
    model: str | None = None,
    *,
    fps: float | None = None,
    track: bool = False,
    track_score: float = TRACK_SCORE,
    keep_pixels: bool = False,
    **options: Any,
) -> Generator[Frame, None, None]:
    """Each source's frames in order, until every file has ended. Live sources never end.

    A source or a frame that cannot be read comes as a frame with an `error`, and the rest go on.
    Only a bad request raises, and an outage of the server when no source is live.
    With `keep_pixels` each frame holds its picture, on the GPU if it was decoded there.
    """
    return _each(
        detect_batches(detector, sources, model, fps, track, track_score, keep_pixels, options)
    )


def detect_batches(
    detector: "Detector | Client",
    sources: Cameras,
    model: str | None,
    fps: float | None,
    track: bool,
    track_score: float,
    keep_pixels: bool,
    options: dict[str, Any],
) -> Generator[list[Frame], None, None]:
    """As `detect_video`, with the frames that are ready together in a list."""
    require_extra()
    cameras, shared = named_cameras(sources, fps), Options.of(options).given()
    score = number(0, 1).read("track_score", track_score)
    trackers = {camera.name: Tracker(camera.fps, score) for camera in cameras if track}
    _try_options(detector, cameras, model, shared)
    return _batches(detector, cameras, model, shared, trackers, keep_pixels)


def require_extra() -> None:
    if not (find_spec("av") and find_spec("trackforge")):
        raise SetupError("video needs PyAV and trackforge: pip install 'ssdserve[video]'")


def _try_options(
    detector: "Detector | Client",
    cameras: Sequence[Camera],
    model: str | None,
    shared: dict[str, Any],
) -> None:
    """An unknown label is refused now, not when its camera comes on line."""
    blanks = {c.options: Image(_BLANK, c.name, c.options) for c in reversed(cameras)}
    for result in detector.detect(list(blanks.values()), model, **shared):
        if result.error is not None and result.error.code is ErrorCode.INVALID_ARGUMENT:
            raise invalid(f"{result.id}: {result.error.message}")


def _each(batches: Generator[list[Frame], None, None]) -> Generator[Frame, None, None]:
    with closing(batches):
        for batch in batches:
            yield from batch


def _batches(
    detector: "Detector | Client",
    cameras: Sequence[Camera],
    model: str | None,
    shared: dict[str, Any],
    trackers: dict[str, Tracker],
    keep_pixels: bool,
) -> Generator[list[Frame], None, None]:
    from ssdserve.video.nvdec import default_stream
    from ssdserve.video.reader import Reader

    gpu = getattr(detector, "gpu", None)
    mailbox: Mailbox[Arrival] = Mailbox(camera.name for camera in cameras)
    readers = [Reader(camera, gpu, mailbox) for camera in cameras]
    try:
        for reader in readers:
            reader.start()
        while batch := mailbox.take():
            images = [_image(a) for a in batch if not isinstance(a.picture, DetectError)]
            try:
                with default_stream(gpu):
                    results = iter(detector.detect(images, model, **shared) if images else ())
            except DetectError as error:
                if not (error.retryable and any(reader.watching for reader in readers)):
                    raise
                results = iter(ResultBatch.failed([image.id for image in images], error))
            frames = []
            for camera, index, when, picture in batch:
                failed = isinstance(picture, DetectError)
                result = ResultBatch.failed([camera.name], picture)[0] if failed else next(results)
                ids: list[int | None] = []
                kept = picture if keep_pixels else None
                frames.append(frame := Frame(camera.name, index, when, result, ids, kept))
                if trackers and result.error is None:
                    ids += trackers[camera.name].update(frame.detections, when)
            del batch, images  # their pictures make room for the next
            yield frames
    finally:
        mailbox.close()
        deadline = time.monotonic() + _LEAVING_SECONDS
        for reader in filter(Reader.is_alive, readers):
            reader.join(max(0, deadline - time.monotonic()))


def _image(arrival: "Arrival") -> Image[Any]:
    camera = arrival.camera
    return Image(
        arrival.picture, camera.name, None if camera.options is NO_OPTIONS else camera.options
    )
