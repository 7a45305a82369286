"""The detections to score, and reading them from COCO results or the file that `detect` writes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from ssdserve.errors import SetupError
from ssdserve.scripts.accuracy.coco import (
    Annotations,
    Id,
    Instances,
    Photo,
    ScoredBox,
    match_categories,
    read_json,
    with_listed_ids,
)
from ssdserve.scripts.accuracy.photo_names import names_of
from ssdserve.scripts.output.terminal import note


@dataclass
class Findings:
    """What a model made of the annotated photos, in the annotations' ids."""

    boxes: list[ScoredBox] = field(default_factory=list)
    seen: set[Id] = field(default_factory=set)  # the photos that it is known to have been given
    failed: set[Id] = field(default_factory=set)
    resized: list[str] = field(default_factory=list)

    def check_size(self, photo: Photo, width: float, height: float) -> None:
        if photo.width and width and (photo.width, photo.height) != (width, height):
            self.resized.append(photo.file_name)


def read_findings(files: Sequence[Path], truth: Annotations) -> Findings:
    findings = Findings()
    for file in files:
        content = read_json(file, list[ScoredBox] | Instances[ScoredBox], "results")
        before, findings.seen = findings.seen, set()
        if isinstance(content, list):
            findings.boxes += (boxes := with_listed_ids(content, truth, file))
            findings.seen = {box.image_id for box in boxes}
        else:
            _add_by_name(findings, content, truth, file)
        if repeated := findings.seen & before:
            raise SetupError(f"{file} repeats image id {repeated.pop()!r} of an earlier file")
        findings.seen |= before
    return findings


def categories_for(model: str, labels: Sequence[str], truth: Annotations) -> dict[str, Id]:
    """Each label's category id. Says which categories no label names."""
    categories = match_categories(labels, truth.categories)
    lacking = [each.name for each in truth.categories if each.id not in categories.values()]
    if not categories:
        raise SetupError(
            f"none of {model}'s labels ({_some(labels)}) names a category ({_some(lacking)})"
        )
    if lacking:
        note(f"{model} has no label for {len(lacking)} categories, which score 0: {_some(lacking)}")
    return categories


def _add_by_name(
    findings: Findings, own: Instances[ScoredBox], truth: Annotations, file: Path
) -> None:
    """The file numbers photos and classes in its own way, so they are matched by name."""
    boxes = with_listed_ids(own.annotations, own, file)
    theirs = {photo.file_name: photo for photo in own.images}
    names = [*theirs, *(failed.file_name for failed in own.errors)]
    matches, photos = names_of(truth.images, names), {}
    if others := sorted(set(names) - set(matches.values())):
        fact = f"{len(others):,} photos of {file}, such as {others[0]}, are not in the annotations"
        if not matches:
            raise SetupError(fact)
        note(f"{fact}, and are left out")
    for photo, name in matches.items():
        findings.seen.add(photo.id)
        if same := theirs.get(name):
            photos[same.id] = photo.id
            findings.check_size(photo, same.width, same.height)
        else:
            findings.failed.add(photo.id)
    by_label = categories_for(str(file), [each.name for each in own.categories], truth)
    categories = {each.id: by_label[each.name] for each in own.categories if each.name in by_label}
    findings.boxes += [
        replace(box, image_id=photos[box.image_id], category_id=categories[box.category_id])
        for box in boxes
        if box.image_id in photos and box.category_id in categories
    ]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", …" if len(names) > 8 else "")
