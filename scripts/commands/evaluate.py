"""`ssdserve evaluate`"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import click
import msgspec

from ssdserve.errors import SetupError
from ssdserve.scripts.accuracy.coco import (
    Annotations,
    Found,
    Photo,
    Scores,
    match_categories,
    read_json,
    score,
)
from ssdserve.scripts.archive.detecting import Request
from ssdserve.scripts.flags.options import option_flags
from ssdserve.scripts.flags.server import Target, target_flags
from ssdserve.scripts.flags.types import Output
from ssdserve.scripts.output.terminal import note, plain, show_notices
from ssdserve.system.progress import with_progress
from ssdserve.system.whole_file import staged

# mAP rewards the long tail of doubtful boxes, which a model's own defaults cut off.
_DEFAULTS: dict[str, Any] = {"min_score": 0.02, "max_detections": 100, "nms": "per_class"}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--images", type=click.Path(exists=True, file_okay=False, path_type=Path), help="The photos."
)
@click.option("--annotations", type=_FILE, required=True, help="A COCO instances file.")
@click.option("--skip-missing", is_flag=True, help="Leave out listed photos that are not there.")
@click.option("--save-detections", type=Output(), help="Write a COCO results file.")
@click.option("--no-score", is_flag=True, help="Only save the detections.")
@click.option(
    "--detections",
    "saved",
    type=_FILE,
    multiple=True,
    help="Score this COCO results file instead of detecting. Repeats, for a set done in parts.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@target_flags
@option_flags
def command(
    images: Path | None,
    annotations: Path,
    skip_missing: bool,
    save_detections: Path | None,
    no_score: bool,
    saved: tuple[Path, ...],
    as_json: bool,
    target: Target,
    options: dict[str, Any],
) -> None:
    """Measure COCO mAP, and AP by class.

    Unless flags say otherwise: per-class NMS, scores from 0.02, 100 boxes a photo. A photo that
    fails counts as one in which nothing was found, and the exit status is then 1.
    """
    show_notices()
    if images is None and (skip_missing or not saved):
        raise click.UsageError("--images is needed")
    if no_score and save_detections is None:
        raise click.UsageError("--no-score needs --save-detections")
    if save_detections and save_detections.resolve() == annotations.resolve():
        raise click.UsageError("--save-detections would overwrite the annotations")
    truth = read_json(annotations, Annotations, "annotations")
    if not truth.images or not truth.categories:
        raise SetupError(f"{annotations} lists no photos, or no categories")
    [(commonest, times)] = Counter(photo.id for photo in truth.images).most_common(1)
    if times > 1:
        raise SetupError(f"{annotations} lists image id {commonest!r} twice")
    paths = _locate(truth.images, images, skip_missing) if images else {}
    photos = list(paths) or truth.images

    if saved:
        found, failures = _load(saved, truth), 0
        _note_absent(photos, found)
    else:
        with target.connect() as detector:
            request = Request(detector, target.model_name, _DEFAULTS | options)
            found, failures = _detect(request, truth, paths)
    try:
        if save_detections is not None:
            with staged(save_detections) as temporary:
                temporary.write_bytes(msgspec.json.encode(found))
    except OSError as error:
        raise SetupError(f"cannot write {save_detections}: {error.strerror}") from error
    finally:  # a full disk must not cost the scores too
        if not no_score:
            _print(score(truth, photos, found), len(photos), failures, as_json)
    if failures:
        note(f"{failures:,} of {len(photos):,} photos failed, and count as empty")
        sys.exit(1)


def _locate(photos: Sequence[Photo], folder: Path, skip_missing: bool) -> dict[Photo, Path]:
    paths, missing = {}, []
    for photo in photos:
        # Labelling tools often record the path that a photo had on the labeller's machine.
        places = (folder / photo.file_name, folder / PureWindowsPath(photo.file_name).name)
        if path := next(filter(Path.is_file, places), None):
            paths[photo] = path
        else:
            missing.append(photo.file_name)
    if missing:
        fact = f"{len(missing):,} of the {len(photos):,} listed photos are not in {folder}"
        if not (paths and skip_missing):
            way_out = "; --skip-missing scores the rest" if paths else ""
            raise SetupError(plain(f"{fact}, such as {missing[0]}{way_out}"))
        note(f"{fact}, and are left out")
    return paths


def _load(files: Sequence[Path], truth: Annotations) -> list[Found]:
    found: list[Found] = []
    listed = {photo.id for photo in truth.images}
    for file in files:
        part = read_json(file, list[Found], "results")
        ids = {box.image_id for box in part}
        if strangers := ids - listed:
            raise SetupError(f"{file} has image id {strangers.pop()!r}, which the annotations lack")
        if repeated := ids & {box.image_id for box in found}:
            raise SetupError(f"{file} repeats image id {repeated.pop()!r} of an earlier file")
        found += part
    return found


def _note_absent(photos: Sequence[Photo], found: Sequence[Found]) -> None:
    """A results file cannot tell an empty scene from a photo that was never looked at."""
    present = {box.image_id for box in found}
    if absent := [photo.file_name for photo in photos if photo.id not in present]:
        note(
            f"{len(absent):,} of {len(photos):,} photos, such as {absent[0]}, have no entry in "
            "the detections, and count as empty"
        )


def _detect(
    request: Request,
    truth: Annotations,
    paths: dict[Photo, Path],
) -> tuple[list[Found], int]:
    categories = _categories(request, truth)
    found, failures, resized = [], 0, []
    results = request.detector.detect_iter(paths.values(), request.model, **request.options)
    for photo, result in zip(paths, with_progress(results, len(paths)), strict=True):
        if result.error is not None:
            note(f"{result.id}: {result.error.message}")
            failures += 1
            continue
        if photo.width and (photo.width, photo.height) != (result.width, result.height):
            resized.append(photo.file_name)
        found += msgspec.convert(result.to_coco(photo.id, categories), list[Found])
    if resized:
        note(
            f"{len(resized):,} photos, such as {resized[0]}, are not of the annotated size when "
            "upright. If they were resized or turned since labelling, the scores are too low."
        )
    return found, failures


def _categories(request: Request, truth: Annotations) -> dict[str, int]:
    model = request.model_info()
    name, labels = model.name, model.labels
    categories = match_categories(labels, truth.categories)
    lacking = [c.name for c in truth.categories if c.id not in categories.values()]
    if not categories:
        raise SetupError(
            plain(f"none of {name}'s labels ({_some(labels)}) names a category ({_some(lacking)})")
        )
    if lacking:
        note(f"{name} has no label for {len(lacking)} categories, which score 0: {_some(lacking)}")
    note(f"evaluating {name} on {request.detector.list_models().device}")
    return categories


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (", …" if len(names) > 8 else "")


def _print(scores: Scores, photos: int, failures: int, as_json: bool) -> None:
    if as_json:
        counts = {"photos": photos, "failed": failures}
        click.echo(json.dumps({**scores.summary, **counts, "AP by class": scores.by_class}))
        return
    click.echo(f"{'class':<24} {'AP':>6}")
    for table in (scores.by_class, scores.summary):
        for name, value in table.items():
            click.echo(f"{plain(name):<24} {'-' if value is None else f'{value:.2f}':>6}")
        click.echo()
    click.echo(f"on {photos:,} photos")
