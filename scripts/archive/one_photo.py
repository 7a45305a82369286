"""Reads one photo whole, from a path or a URL, and tells a video from a photo."""

import re

from ssdserve.calls.sources import content_of
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.archive import remote
from ssdserve.scripts.archive.formats.archive import Content
from ssdserve.scripts.sources.names import is_photo, is_url, is_video

# MP4 and QuickTime but for the brands of photos, Matroska, AVI, and a camera's multipart reply
_VIDEO = re.compile(
    rb".{4}ftyp(?!avi|he|m[is]f1|crx)|\x1a\x45\xdf\xa3|RIFF.{4}AVI "
    rb"|\s*--[^\n]*\n(?:[^\n]+\n){0,8}(?i:content-type: *image/jpeg)",
    re.DOTALL,
)
_NEXT_FRAME = re.compile(rb"\xff\xd9[\0\r\n\xff]{0,16}\xff\xd8\xff")


def fetch(name: str, max_bytes: int) -> Content:
    if is_video(name):
        return remote.video_error()
    try:
        if is_url(name):
            data = remote.read(name, 0, max_bytes + 1)
        else:
            data = bytes(content_of(name, max_bytes))  # type: ignore[arg-type]
    except DetectError as error:
        return error
    if not is_photo(name) and _holds_video(data):
        return remote.video_error()
    return too_large(max_bytes) if len(data) > max_bytes else data


def too_large(max_bytes: int) -> DetectError:
    message = f"the image is larger than the limit of {max_bytes:,} bytes"
    return DetectError(ErrorCode.TOO_LARGE, message)


def _holds_video(data: bytes) -> bool:
    """Motion-JPEG is JPEGs end to end. So is a phone's photo with a gain or depth map, but that
    announces them in its metadata."""
    if not data.startswith(b"\xff\xd8"):
        return _VIDEO.match(data[:1024]) is not None
    second = _NEXT_FRAME.search(data)
    return bool(second) and not re.search(rb"MPF\0|ns\.adobe\.com/xap", data[: 1 << 18])
