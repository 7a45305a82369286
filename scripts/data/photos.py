"""Finds the photos in what a user names on the command line."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssdserve.errors import SetupError

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif"),
)


def find_photos(names: Sequence[str], skip: Path | None = None) -> list[str]:
    """Files as given, missing ones too, and the photos below folders other than `skip`.

    Plain strings, which take a fraction of the memory of as many Paths.
    """
    photos: list[str] = []
    skipped = skip and skip.resolve()
    for name in names:
        # Path.is_dir raises for a name that may not be looked at, which must fail alone.
        photos += _below(name, skipped) if os.path.isdir(name) else [name]  # noqa: PTH112
    if not photos:
        raise SetupError(f"there is no photo in {', '.join(names)}")
    return photos


def _below(folder: str, skipped: Path | None) -> Iterator[str]:
    # A folder that cannot be listed is passed on as a photo, and so is reported as unreadable.
    unreadable: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=unreadable.append):
        folders[:] = sorted(
            name for name in folders if name[0] != "." and Path(parent, name).resolve() != skipped
        )
        for name in sorted(files):
            path = os.path.join(parent, name)  # noqa: PTH118
            if name[0] != "." and name.lower().endswith(_SUFFIXES) and not _is_pipe(path):
                yield path
    yield from (error.filename for error in unreadable)


def _is_pipe(path: str) -> bool:
    """Opening one that nobody writes to would hang the whole run."""
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)  # noqa: PTH116
    except OSError:
        return False
