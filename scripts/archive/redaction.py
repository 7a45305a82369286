"""How `--redact` looks for what it hides, and where it may save. A miss is the costly error."""

import math
from dataclasses import replace
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.info import ModelInfo
from ssdserve.options import Options, Tiles
from ssdserve.results import ResultBatch
from ssdserve.scripts.archive.detecting import Query
from ssdserve.scripts.archive.formats.archive import Content
from ssdserve.scripts.output.signed_pictures import kind_of
from ssdserve.scripts.sources.names import is_photo

MIN_SCORE = 0.2
_OVERLAP = Tiles(1, 1).overlap


def check_folder(folder: Path) -> None:
    """It is meant to be handed on, so a picture in it that hides nothing would leak."""
    for path in folder.rglob("*"):
        if is_photo(path.name) and path.is_file() and kind_of(str(path)) != "redacted":
            raise SetupError(
                f"--redact needs a folder with no other pictures, and {path} is not a redacted copy"
            )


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
    """Enough that the network sees the photo at full size, or else as near to that as `most` do."""
    sides = height / model.input_height, width / model.input_width
    while True:
        rows, columns = (max(1, math.ceil((side - _OVERLAP) / (1 - _OVERLAP))) for side in sides)
        if rows * columns <= max(most, 1):
            return Tiles(rows, columns)
        sides = 0.97 * sides[0], 0.97 * sides[1]
