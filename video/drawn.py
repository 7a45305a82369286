"""Copies of the sources with boxes, ids, zones and lines drawn, as H.264 in MP4."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, ImageOps

from ssdserve.drawing.boxes import draw_boxes
from ssdserve.errors import SetupError
from ssdserve.options import Options
from ssdserve.video.cameras import Camera, scheme_of
from ssdserve.video.frames import Frame
from ssdserve.video.overlay import Overlay

_MARK = "drawn by ssdserve"  # starts the comment by which a later run knows what it may replace
_TICK = Fraction(1, 1000)
_BT709 = 1

log = logging.getLogger(__name__)


class DrawnVideos:
    """`out` is a folder, or for a lone source a file whose name ends in .mp4. `cameras` gives those
    that are being watched. A camera that changes gets a new video."""

    def __init__(self, out: Path, cameras: Callable[[], list[Camera]], shared: Options) -> None:
        self._cameras, self._shared = cameras, shared
        self._taken: set[str] = set()
        first = cameras()
        self._sources = {Path(c.source).resolve() for c in first if not scheme_of(c.source)}
        self._stem: str | None = None
        if out.suffix.lower() != ".mp4" or out.is_dir():
            self._folder = out
            self._videos = {camera.name: self._video(camera) for camera in first}
        else:
            self._check_lone(out, len(first))
            self._folder, self._stem = out.parent, out.stem
            self._videos = {first[0].name: self._video(first[0], out)}
        self._folder.mkdir(parents=True, exist_ok=True)

    def add(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if frame.source not in self._videos:
                added = [camera for camera in self._cameras() if camera.name == frame.source]
                if not added:
                    continue
                self._videos[frame.source] = self._video(added[0])
            self._videos[frame.source].add(frame)
            if frame.last:
                self._videos.pop(frame.source).close()

    def close(self) -> None:
        with ExitStack() as stack:
            for video in self._videos.values():
                stack.callback(video.close)

    def _check_lone(self, path: Path, sources: int) -> None:
        if sources != 1:
            raise SetupError(f"each of the {sources} sources gets a video, so give --draw a folder")
        if path.is_symlink() or (path.exists() and not _comment_of(path).startswith(_MARK)):
            raise SetupError(f"{path} exists, and ssdserve did not draw it; draw somewhere else")
        if path.resolve() in self._sources:
            raise SetupError(f"{path} is one of the sources; draw somewhere else")

    def _video(self, camera: Camera, path: Path | None = None) -> "DrawnVideo":
        path = path or self._free_path(camera)
        self._taken.add(path.name.casefold())
        overlay = Overlay(camera.options.over(self._shared), camera.lines or ())
        return DrawnVideo(path, camera, overlay)

    def _free_path(self, camera: Camera) -> Path:
        """Only a video that was drawn from the same file is replaced, since that can be redone."""
        stem = self._stem or _stem_of(camera)
        paths = (self._folder / f"{stem}{f'-{n}' if n > 1 else ''}.mp4" for n in count(1))
        return next(
            path
            for path in paths
            if path.name.casefold() not in self._taken and not path.is_symlink()
            if not path.exists()
            or (
                not scheme_of(camera.source)
                and _comment_of(path) == _comment_for(camera)
                and path.resolve() not in self._sources
            )
        )


class DrawnVideo:
    """It has the size of its first frame, and plays at its source's speed."""

    def __init__(self, path: Path, camera: Camera, overlay: Overlay) -> None:
        self._path, self._camera, self._overlay = path, camera, overlay
        self._stream: Any = None
        self._size, self._start, self._tick = (0, 0), 0.0, -1

    def add(self, frame: Frame) -> None:
        self._overlay.count(frame.events)
        if frame.error is not None:
            return
        picture = Image.fromarray(frame.pixels())
        self._overlay.draw(picture)
        draw_boxes(picture, frame.detections, frame.track_ids)
        if self._stream is None:
            self._start = frame.stream_time
            self._open(*picture.size)
        if picture.size != self._size:
            picture = ImageOps.pad(picture, self._size)
        encoded = av.VideoFrame.from_image(picture).reformat(
            format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        self._tick = max(self._tick + 1, round((frame.stream_time - self._start) / _TICK))
        encoded.pts, encoded.time_base = self._tick, _TICK
        self._stream.container.mux(self._stream.encode(encoded))

    def close(self) -> None:
        if self._stream is not None:
            with self._stream.container as container:
                container.mux(self._stream.encode(None))

    def _open(self, width: int, height: int) -> None:
        # Written in fragments, so that a run that is killed leaves a file that plays.
        fragments = {
            "movflags": "hybrid_fragmented",
            "frag_duration": "1000000",
            "flush_packets": "1",
        }
        container = av.open(f"file:{self._path}", "w", "mp4", container_options=fragments)
        container.metadata["comment"] = _comment_for(self._camera)
        stream = container.add_stream(
            "libx264", options={"preset": "veryfast", "tune": "zerolatency"}
        )
        encoder = stream.codec_context
        self._size = width + width % 2, height + height % 2  # as 4:2:0 needs
        encoder.width, encoder.height = self._size
        encoder.pix_fmt = "yuv420p"
        encoder.colorspace, encoder.color_range = _BT709, ColorRange.MPEG
        stream.time_base = encoder.time_base = _TICK
        self._stream = stream
        log.info("%s: drawing in %s", self._camera.name, self._path)


def _stem_of(camera: Camera) -> str:
    unnamed_file = not scheme_of(camera.source) and Path(camera.name) == Path(camera.source)
    words = Path(camera.name).stem if unnamed_file else camera.name.rpartition("://")[2]
    return re.sub(r"[^\w.]+", "-", words).strip("-.")[:60] or "video"


def _comment_for(camera: Camera) -> str:
    """A file is told by a digest of its path, size and time: recorders use their names again."""
    if scheme_of(camera.source) or not (path := Path(camera.source).resolve()).is_file():
        return _MARK
    status = path.stat()
    identity = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
    return f"{_MARK} from {hashlib.sha256(identity).hexdigest()[:16]}"


def _comment_of(path: Path) -> str:
    try:
        with av.open(f"file:{path}", "r", "mp4") as container:
            return container.metadata.get("comment", "")
    except (av.FFmpegError, UnicodeDecodeError):
        return ""
