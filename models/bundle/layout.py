"""Finds the bundles under the paths given to `--model`.

A path is a bundle, a folder of numbered versions (`det/1`, `det/2`), or a folder that holds
bundles and such folders.
"""

import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from ssdserve.models.bundle.store import ANCHORS, MANIFEST, NETWORK

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Location:
    path: Path
    numbered: bool = False  # it is a version of the model that its parent folder names

    @property
    def model_folder(self) -> Path:
        return self.path.parent if self.numbered else self.path

    @property
    def model_name(self) -> str:
        """The folder's name. A link is not followed, since its name is the user's choice."""
        return Path(os.path.abspath(self.model_folder)).name  # noqa: PTH100

    @property
    def number(self) -> int:
        return int(self.path.name) if self.numbered else 0


def find_bundles(source: Path, serving: Collection[Location]) -> Iterator[Location]:
    """An empty folder may be a copy under way or a volume that is not mounted, so it removes no
    model: what was `serving` from it is listed again, and then fails to load."""
    if not source.exists():
        return
    inside = _visible(source)
    plain = any(_is_bundle(path) and not _is_number(path) for path in inside)
    had_versions = any(each.numbered and each.model_folder == source for each in serving)
    # Beside bundles with other names, a folder such as `300` is a plain bundle too.
    may_be_one = _is_bundle(source) or had_versions or not plain
    if may_be_one and (found := _one_model(source, serving)):
        yield from found
        return
    found = [location for path in inside for location in _one_model(path, serving)]
    yield from found or (each for each in serving if each.model_folder.parent == source)
    if not source.is_dir():
        yield Location(source)  # loading it says what is wrong


def version_folders(folder: Path) -> list[Path]:
    """A model's numbered folders, lowest first. An empty one is not a version yet."""
    numbered = [path for path in _visible(folder) if _is_number(path) and _visible(path)]
    return sorted(numbered, key=lambda path: int(path.name))


def _one_model(folder: Path, serving: Collection[Location]) -> list[Location]:
    versions = version_folders(folder)
    if _is_bundle(folder):
        if any(map(_is_bundle, versions)):
            log.warning("%s is a bundle itself, so its numbered folders are not served", folder)
        return [Location(folder)]
    before = [each for each in serving if each.model_folder == folder]
    if not any(map(_is_bundle, versions)):
        return before
    emptied = [each for each in before if each.numbered and each.path.exists()]
    found = {*emptied, *(Location(path, numbered=True) for path in versions)}
    return sorted(found, key=lambda each: (each.number, each.path))


def _visible(folder: Path) -> list[Path]:
    """Hidden entries are imports under way, or the links of a Kubernetes volume."""
    return sorted(folder.glob("[!.]*"))


def _is_number(path: Path) -> bool:
    return path.name.isascii() and path.name.isdigit()


def _is_bundle(path: Path) -> bool:
    return any((path / name).exists() for name in (MANIFEST, ANCHORS, NETWORK))
