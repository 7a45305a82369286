"""How `--redact` looks for what it hides, and where it may save. A miss is the costly error."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.info import ModelInfo
from ssdserve.options import Options, Tiles
from ssdserve.results import ResultBatch
from ssdserve.scripts.archive.detecting import Query
from ssdserve.scripts.archive.formats.archive import Content
from ssdserve.scripts.output.signed_pictures import Kind, kind_of
from ssdserve.scripts.sources.names import is_photo

MIN_SCORE = 0.2
_OVERLAP = Tiles(1, 1).overlap
_ENLARGEMENT = 1.75  # two overlapping tiles span a little more than this


def check_folders(folders: Mapping[Kind, Path]) -> None:
    """Redacted copies are meant to be handed on, so a picture among them that hides nothing would
    leak. It makes no difference which of the two comes first."""
    safe = folders.get("redacted")
    for path, kind in _pictures_in(safe) if safe else ():
        if kind != "redacted":
            raise SetupError(
                f"--redact needs a folder with no other pictures, and {path} is not a redacted copy"
            )
    for folder in folders.values():
        if not (safe and safe.resolve().is_relative_to(folder.resolve())):
            kinds = (kind for _, kind in _pictures_in(folder))
            if next(kinds, None) == "redacted" and all(kind == "redacted" for kind in kinds):
                raise SetupError(f"{folder} holds redacted copies, and other pictures hide nothing")


def _pictures_in(folder: Path) -> Iterator[tuple[Path, str | None]]:
    """Each with how we made it, if we did. One that a killed run left has no suffix."""
    for path in filter(Path.is_file, folder.rglob("*")):
        if (kind := kind_of(str(path))) or is_photo(path.name):
            yield path, kind


def search_options(query: Query) -> Options:
    """The user's, over a low threshold and no cap that would leave part of a crowd in the clear."""
    defaults = Options(
        min_score=min(MIN_SCORE, query.model().defaults.min_score or MIN_SCORE),
        max_detections=query.server.limits.max_detections,
        nms_topk=0,
    )
    return Options(**query.options).over(defaults)


def search(query: Query, ids: list[str], contents: list[Content]) -> ResultBatch:
    """With tiles for each photo's size, unless the user has said where to look."""
    options = search_options(query)
    if options.tiles or options.regions:
        return query.results(ids, contents, [options] * len(ids))
    # Only a detector knows a photo's upright size for sure, and asking costs one more crop.
    model, most = query.model(), query.server.limits.max_crops - 1
    sizes = query.results(ids, contents).sizes.tolist()
    grids = [tiles_for(width, height, model, most) for width, height in sizes]
    return query.results(ids, contents, [replace(options, tiles=grid) for grid in grids])


def tiles_for(width: int, height: int, model: ModelInfo, most: int) -> Tiles:
    """Enough that the network sees the photo at full size, or else as near to that as `most` do.
    A photo that is hardly larger than the network's input is seen enlarged, in two tiles a side."""
    sides = height / model.input_height, width / model.input_width
    if 0 < max(sides) < _ENLARGEMENT:
        scale = _ENLARGEMENT / max(*sides, 1)
        sides = scale * sides[0], scale * sides[1]
    while True:
        rows, columns = (max(1, math.ceil((side - _OVERLAP) / (1 - _OVERLAP))) for side in sides)
        if rows * columns <= max(most, 1):
            return Tiles(rows, columns)
        sides = 0.97 * sides[0], 0.97 * sides[1]
