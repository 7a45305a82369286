"""Copies of the sources with boxes, ids and zones drawn, as H.264 in MP4."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ssdserve.drawing.boxes import draw_boxes
from ssdserve.errors import SetupError
from ssdserve.options import Options
from ssdserve.video.cameras import Camera, scheme_of
from ssdserve.video.frames import Frame

_MARK = "drawn by ssdserve"  # the file's comment, by which a later run knows what it may replace
_TICK = Fraction(1, 1000)
_BT709 = 1


@contextmanager
def drawn_videos(
    out: Path, cameras: Sequence[Camera], shared: Options
) -> Iterator[dict[str, "DrawnVideo"]]:
    """By camera name. `out` is a folder, or for a lone source a file whose name ends in .mp4."""
    with ExitStack() as stack:
        yield {
            camera.name: stack.enter_context(closing(DrawnVideo(path, camera.options.over(shared))))
            for camera, path in zip(cameras, output_paths(out, cameras), strict=True)
        }


def output_paths(out: Path, cameras: Sequence[Camera]) -> list[Path]:
    """Refuses to replace a source, or a file that an earlier run did not draw."""
    if out.suffix.lower() != ".mp4" or out.is_dir():
        taken: set[str] = set()
        paths = [out / _free_name(camera, taken) for camera in cameras]
    elif len(cameras) == 1:
        paths = [out]
    else:
        raise SetupError(
            f"each of the {len(cameras)} sources gets a video, so give --draw a folder"
        )
    files = [Path(c.source) for c in cameras if not scheme_of(c.source) and Path(c.source).exists()]
    for path in paths:
        if path.is_symlink() or (path.exists() and not _is_ours(path)):
            raise SetupError(f"{path} exists, and ssdserve did not draw it; draw somewhere else")
        if path.exists() and any(map(path.samefile, files)):
            raise SetupError(f"{path} is one of the sources; draw somewhere else")
    return paths


class DrawnVideo:
    """It has the size of its first frame, and plays at the speed at which frames came."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        self._stream: Any = None
        self._size, self._start, self._tick = (0, 0), 0.0, -1
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, frame: Frame) -> None:
        picture = Image.fromarray(frame.pixels())
        _draw_zones(picture, self._options)
        tracked = zip(frame.detections, frame.track_ids, strict=True)
        draw_boxes(picture, [replace(d, label=f"{d.label} #{n}") if n else d for d, n in tracked])
        if self._stream is None:
            self._start = frame.time
            self._open(*picture.size)
        if picture.size != self._size:
            picture = ImageOps.pad(picture, self._size)
        encoded = av.VideoFrame.from_image(picture).reformat(
            format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        self._tick = max(self._tick + 1, round((frame.time - self._start) / _TICK))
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
        container.metadata["comment"] = _MARK
        stream = container.add_stream(
            "libx264", options={"preset": "veryfast", "tune": "zerolatency"}
        )
        encoder = stream.codec_context
        self._size = width + width % 2, height + height % 2  # as 4:2:0 needs
        encoder.width, encoder.height = self._size
        encoder.pix_fmt, encoder.colorspace, encoder.color_range = (
            "yuv420p",
            _BT709,
            ColorRange.MPEG,
        )
        stream.time_base = encoder.time_base = _TICK
        self._stream = stream


def _draw_zones(picture: Image.Image, options: Options) -> None:
    pen, size = ImageDraw.Draw(picture, "RGBA"), max(11, round(max(picture.size) / 40))
    ignored = [("", polygon) for polygon in options.ignore or ()]
    for name, polygon in [*ignored, *(options.zones or ())]:
        corners = [(x * (picture.width - 1), y * (picture.height - 1)) for x, y in polygon]
        pen.polygon(corners, fill=(255, 255, 255, 40) if name else (0, 0, 0, 110))
        pen.line([*corners, corners[0]], "white" if name else "black", max(2, size // 8))
        if name:
            x, y = (sum(values) / len(corners) for values in zip(*corners, strict=True))
            text, font = " ".join(name.split()), ImageFont.load_default(size)
            pen.text((x, y), text, "white", font, "mm", stroke_width=1, stroke_fill="black")


def _free_name(camera: Camera, taken: set[str]) -> str:
    unnamed_file = not scheme_of(camera.source) and Path(camera.name) == Path(camera.source)
    words = Path(camera.name).stem if unnamed_file else camera.name.rpartition("://")[2]
    stem = re.sub(r"[^\w.]+", "-", words).strip("-.")[:60] or "video"
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.mp4" for n in count(1))
    taken.add((name := next(n for n in names if n.casefold() not in taken)).casefold())
    return name


def _is_ours(path: Path) -> bool:
    try:
        with av.open(f"file:{path}", "r", "mp4") as container:
            return container.metadata.get("comment") == _MARK
    except (av.FFmpegError, UnicodeDecodeError):
        return False
