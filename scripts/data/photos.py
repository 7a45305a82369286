"""Finds the photos below a folder, and counts what it leaves out."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.scripts.output.signed_pictures import kind_of
from ssdserve.scripts.output.terminal import note
from ssdserve.scripts.sources.names import reason_to_leave_out

OWN_PICTURE = "pictures that ssdserve made"


class LeftOut:
    def __init__(self) -> None:
        self.reasons: dict[str, tuple[int, str]] = {}  # a count and an example for each

    def add(self, reason: str, name: str, count: int = 1) -> None:
        before, example = self.reasons.get(reason, (0, name))
        self.reasons[reason] = before + count, example

    def include(self, reasons: Mapping[str, tuple[int, str]]) -> None:
        for reason, (count, example) in reasons.items():
            self.add(reason, example, count)

    def __str__(self) -> str:
        """Empty if nothing was."""
        reasons = sorted(self.reasons.items())
        lines = [f"  {count:,} {reason}, such as {name}" for reason, (count, name) in reasons]
        total = sum(count for _, (count, _) in reasons)
        return "\n".join([f"left out {total:,}:", *lines]) if total else ""


class FolderScan:
    """`pictures` are the folders in which this run saves pictures."""

    def __init__(self, left_out: LeftOut, pictures: Sequence[Path] = ()) -> None:
        self._left_out = left_out
        self._pictures = [folder.resolve() for folder in pictures]

    def photos(self, top: str) -> Iterator[str]:
        """In order of name, a folder's own photos before those of its folders."""
        waiting = [top]
        while waiting:
            folder = waiting.pop()
            try:
                files, folders = self._entries(folder)
            except OSError:
                yield folder  # as a photo, and so reported as unreadable
                continue
            waiting += sorted(folders, reverse=True)
            files.sort()
            # Opening every file would slow a plain run, so there the first speaks for its folder.
            if self._pictures or (files and kind_of(files[0]) == "drawn"):
                files = [path for path in files if not self._is_own(path)]
            yield from files

    def is_output(self, path: str) -> bool:
        """Whether it is one of our pictures, in a folder in which this run saves them."""
        inside = any(map(Path(os.path.realpath(path)).is_relative_to, self._pictures))
        return inside and os.path.isfile(path) and kind_of(path) is not None  # noqa: PTH113

    def _is_own(self, path: str) -> bool:
        kind = kind_of(path)
        if own := kind is not None and (kind == "drawn" or self.is_output(path)):
            self._left_out.add(OWN_PICTURE, path)
        return own

    def _entries(self, folder: str) -> tuple[list[str], list[str]]:
        files, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                reason = reason_to_leave_out(entry.name)
                if reason != "hidden" and not entry.is_file(follow_symlinks=False):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
                        continue
                    reason = _reason_against_link(entry.path) or reason
                if reason:
                    self._left_out.add(reason, entry.path)
                else:
                    files.append(entry.path)
        return files, folders


def find_photos(names: Sequence[str]) -> list[str]:
    """Files as given, missing ones too, and the photos below folders, as one list."""
    photos: list[str] = []
    scan = FolderScan(left_out := LeftOut())
    for name in names:
        # Path.is_dir raises for a name that may not be looked at, which must fail alone.
        photos += scan.photos(name) if os.path.isdir(name) else [name]  # noqa: PTH112
    if summary := str(left_out):
        note(summary)
    if not photos:
        raise SetupError(f"there is no photo in {', '.join(names)}")
    return photos


def _reason_against_link(path: str) -> str | None:
    """None for a link to a file, or a broken one, which is then reported as unreadable."""
    if os.path.isdir(path):  # noqa: PTH112
        return "links to folders"
    # Opening a pipe that nobody writes to would hang the whole run.
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        return "pipes or devices"
    return None
