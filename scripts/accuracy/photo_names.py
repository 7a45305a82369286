"""Matches the photos that annotations list to files, or to the photos of another COCO file.

Labelling tools often record the path that a photo had on the labeller's machine, so a path matches
by its longest ending.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from ssdserve.errors import SetupError
from ssdserve.scripts.accuracy.coco import Photo


def files_of(photos: Sequence[Photo], folder: Path) -> dict[Photo, Path]:
    """Leaves out the photos that are not there."""
    files = {}
    for photo in photos:
        places = [*(folder / end for end in _endings(photo.file_name)), folder / photo.file_name]
        if path := next(filter(Path.is_file, places), None):
            files[photo] = path
    _refuse_sharing(files)
    return files


def names_of(photos: Sequence[Photo], names: Iterable[str]) -> dict[Photo, str]:
    """Each photo's name among `names`. Leaves out the photos that have none."""
    whole = {_endings(name)[0]: name for name in names}
    ending_in = defaultdict(list)
    for name in whole.values():
        for ending in _endings(name):
            ending_in[ending].append(name)
    listed = {_endings(photo.file_name)[0] for photo in photos}
    matches = {}
    for photo in photos:
        endings = _endings(photo.file_name)
        ending = next((each for each in endings if each in ending_in), endings[0])
        candidates = [whole[ending]] if ending in whole else ending_in.get(ending, [])
        # `b/1.jpg` is not `a/1.jpg` if the annotations list both, as in a set done in parts.
        candidates = [name for name in candidates if not _is_another(name, endings[0], listed)]
        if len(candidates) > 1:
            raise SetupError(f"{photo.file_name} could be {candidates[0]} or {candidates[1]}")
        if candidates:
            matches[photo] = candidates[0]
    _refuse_sharing(matches)
    return matches


def _is_another(name: str, photo: str, listed: set[str]) -> bool:
    return next((ending for ending in _endings(name) if ending in listed), photo) != photo


def _endings(name: str) -> list[str]:
    """Longest first: `a/b/1.jpg`, `b/1.jpg`, `1.jpg`. Either slash separates folders."""
    path = PureWindowsPath(name)
    parts = path.parts[bool(path.anchor) :]
    return ["/".join(parts[start:]) for start in range(len(parts))] or [name]


def _refuse_sharing(matches: Mapping[Photo, object]) -> None:
    first: dict[object, Photo] = {}
    for photo, match in matches.items():
        if (other := first.setdefault(match, photo)) is not photo:
            raise SetupError(
                f"the annotations' photos {other.file_name} and {photo.file_name} would both be "
                f"scored against {match}"
            )
