"""`detect_video`: the frames of many sources through one `Detector` or `Client`."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ssdserve.errors import SetupError
from ssdserve.options import Options
from ssdserve.video.cameras import Cameras
from ssdserve.video.tracking import TRACK_SCORE

if TYPE_CHECKING:
    from ssdserve.client.sync import Client
    from ssdserve.server.detector import Detector
    from ssdserve.video.run import VideoRun


def detect_video(
    detector: "Detector | Client",
    sources: Cameras,
    model: str | None = None,
    *,
    fps: float | None = None,
    track: bool = False,
    track_score: float = TRACK_SCORE,
    lines: Any = None,
    ca: str | os.PathLike[str] | None = None,
    keep_pixels: bool = False,
    **options: Any,
) -> "VideoRun":
    """Each source's frames in order, until every file has ended. Live sources never end.

    A source or a frame that cannot be read comes as a frame with an `error`, and the rest go on.
    Only a bad request raises, and an outage of the server when no source is live.
    `lines`, such as `{"door": [0, 0.5, 1, 0.5]}`, turns tracking on.
    With `keep_pixels` each frame holds its picture, on the GPU if it was decoded there.
    """
    require_extra()
    from ssdserve.video.run import VideoRun
    from ssdserve.video.watch import ModelRoute

    defaults = {"fps": fps, "track_score": track_score, "lines": lines, "ca": ca}
    return VideoRun(
        lambda own: ModelRoute(detector, own or model),
        sources,
        defaults,
        Options.of(options),
        track,
        keep_pixels,
    )


def require_extra() -> None:
    if not find_spec("av"):
        raise SetupError("video needs PyAV; in the clone, run pip install '.[video]'")
