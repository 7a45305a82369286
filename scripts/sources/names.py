"""What a source's name says of it."""

import re

from ssdserve.video import VIDEO_SUFFIXES

STDIN = "-"
MEMBER = "::"  # in an id, between an archive and its member

PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif"),
)
_ARCHIVE_SUFFIXES = (
    *(".tar", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz"),
    *(".tar.zst", ".tzst", ".tar.lz4", ".7z", ".rar", ".z01", ".zip.001"),  # refused by name
)
_VIDEO_SUFFIXES = *VIDEO_SUFFIXES, ".m3u8"  # in a folder, a playlist would repeat its segments
CAMERAS = ("rtsp://", "rtsps://")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_HIDDEN = re.compile(r"(?:^|/)\.(?!\.?/)")  # but not ./ or ../


def is_url(name: str) -> bool:
    return "://" in name and _URL.match(name) is not None


def is_http(name: str) -> bool:
    return name[:8].lower().startswith(("http://", "https://"))


def is_photo(name: str) -> bool:
    return _path(name).endswith(PHOTO_SUFFIXES)


def is_archive(name: str) -> bool:
    return _path(name).endswith(_ARCHIVE_SUFFIXES)


def is_zip(name: str) -> bool:
    return _path(name).endswith(".zip")


def is_video(name: str) -> bool:
    return _path(name).endswith(_VIDEO_SUFFIXES) or name.startswith(CAMERAS)


def split_member(id: str) -> tuple[str, str]:
    """An archive and its member, or else the whole id and nothing."""
    outer, _, member = id.partition(MEMBER)
    return (outer, member) if member and is_archive(outer) else (id, "")


def reason_to_leave_out(path: str) -> str | None:
    """Of a path below a folder, in a bucket or in an archive. None for a photo."""
    if (path[:1] == "." or "/." in path) and _HIDDEN.search(path):
        return "hidden"
    if path.lower().endswith(PHOTO_SUFFIXES):
        return None
    if is_video(path):
        return "videos, which `ssdserve video` reads"
    return "archives, which are read if named" if is_archive(path) else "without a photo's suffix"


def _path(name: str) -> str:
    return (name.partition("?")[0] if "?" in name and is_http(name) else name).lower()
