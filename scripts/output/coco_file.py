"""A COCO instances file, with a score on each annotation."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from ssdserve.info import ModelInfo
from ssdserve.results import ResultBatch
from ssdserve.scripts.output.json_lines import encoded
from ssdserve.scripts.sources.names import STDIN, is_url, split_member
from ssdserve.scripts.sources.urls import public_name


def write(
    path: Path, batches: Iterable[ResultBatch], model: ModelInfo, sources: Sequence[str]
) -> None:
    """An image's `file_name` is its path below the folder that all the photos share. That is known
    only at the end, so the images wait in a temporary file."""
    names = dict(zip(model.class_ids, model.labels, strict=True))
    head = {
        "info": {"model": model.name, "model_version": model.version},
        "licenses": [],
        "categories": [{"id": id, "name": name} for id, name in names.items()],
    }
    with path.open("wb") as file, TemporaryFile(dir=path.parent) as spool:
        file.write(encoded(head)[:-1])
        _write_list(file, "annotations", _annotations(batches, spool))
        root = _shared_folder(sources, _photos(spool))
        # A reader would take a failed photo for an empty scene, so those are listed apart.
        for name, failed in ("images", False), ("errors", True):
            photos = (each for each in _photos(spool) if ("code" in each) == failed)
            _write_list(
                file, name, (p | {"file_name": p["file_name"][len(root) :]} for p in photos)
            )
        file.write(b"}\n")


def _write_list(file: IO[bytes], name: str, entries: Iterable[dict[str, Any]]) -> None:
    file.write(f',\n"{name}": ['.encode())
    file.writelines((b",\n" if n else b"\n") + encoded(each) for n, each in enumerate(entries))
    file.write(b"]")


def _annotations(batches: Iterable[ResultBatch], spool: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Meanwhile it writes a line to `spool` for each photo."""
    ids, photos = count(1), (photo for batch in batches for photo in batch.to_dicts())
    for number, photo in enumerate(photos, 1):
        entry = {"id": number, "file_name": _whole_path(photo["id"]), "source": photo["id"]}
        about = photo.get("error") or {"width": photo["width"], "height": photo["height"]}
        about.pop("retryable", None)
        spool.write(encoded(entry | about) + b"\n")
        for found in photo.get("detections", ()):
            yield _annotation(next(ids), number, found)


def _annotation(id: int, image_id: int, found: dict[str, Any]) -> dict[str, Any]:
    x1, y1, x2, y2 = found["box"]
    entry = {
        "id": id,
        "image_id": image_id,
        "category_id": found["class_id"],
        "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
        "area": round((x2 - x1) * (y2 - y1), 2),
        "iscrowd": 0,
        "score": found["score"],
    }
    for name in ("region", "zones"):
        if name in found:
            entry[name] = found[name]
    if points := found.get("keypoints"):
        entry["keypoints"] = [n for x, y in points for n in (x, y, 2)]  # 2: visible
        entry["num_keypoints"] = len(points)
    return entry


def _photos(spool: IO[bytes]) -> Iterator[dict[str, Any]]:
    spool.seek(0)
    return map(json.loads, spool)


def _whole_path(id: str) -> str:
    """An archive counts as a folder, since that is where its photos are once it is extracted."""
    outer, member = split_member(id)
    if not is_url(outer):
        outer = os.path.abspath(outer).replace(os.sep, "/")  # noqa: PTH100
    return f"{outer}/{member.removeprefix('./')}" if member else outer


def _shared_folder(sources: Sequence[str], photos: Iterable[dict[str, Any]]) -> str:
    """It ends in a slash. A folder that was named counts even if its photos all lie deeper."""
    named = [f"{_whole_path(public_name(each)).rstrip('/')}/" for each in sources if each != STDIN]
    folder = None
    for path in chain(named, (photo["file_name"] for photo in photos)):
        folder = path[: path.rfind("/") + 1] if folder is None else folder
        while not path.startswith(folder):
            folder = folder[: folder.rfind("/", 0, -1) + 1]
    return folder or ""
