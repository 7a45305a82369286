"""Why a source could not be opened, where FFmpeg says only "I/O error" or "Invalid data"."""

from contextlib import suppress
from pathlib import Path

import av

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.video.cameras import Camera, scheme_of, url_of
from ssdserve.video.sources.tls import check_certificate, tls_options

_SECONDS = 5.0  # for a second look at a URL


def raise_cause(camera: Camera, error: av.FFmpegError) -> None:
    """Returns if it finds none."""
    scheme = scheme_of(camera.source)
    if scheme in ("https://", "rtsps://") and type(error) is av.error.OSError:
        check_certificate(camera, _SECONDS)
    if not isinstance(error, av.InvalidDataError | av.EOFError):
        return
    start = _first_bytes(camera)
    if start is not None and start[4:8] == b"ftyp":
        raise DetectError(
            ErrorCode.TRUNCATED_IMAGE,
            "the MP4 is unfinished: it has no index, as when a recording is killed or a copy is "
            "cut short",
        )
    if start is not None and not scheme:  # a camera that is starting up may send anything
        if not start:
            raise DetectError(ErrorCode.EMPTY_IMAGE, "the file is empty")
        raise DetectError(ErrorCode.NOT_AN_IMAGE, "it is not a video, or its start is damaged")


def _first_bytes(camera: Camera) -> bytes | None:
    """Of a file, or of a URL that has a length. A pipe or a stream cannot be read twice."""
    with suppress(OSError, av.FFmpegError):
        if not (scheme := scheme_of(camera.source)):
            if Path(camera.source).is_file():
                with Path(camera.source).open("rb") as file:
                    return file.read(8)
        elif scheme.startswith("http"):
            url, options = url_of(camera), tls_options(camera)
            with av.open(url, "r", "data", container_options=options, timeout=_SECONDS) as raw:
                return bytes(next(raw.demux())) if raw.size else None
    return None
