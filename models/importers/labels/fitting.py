"""How the rows of a label file meet a model's score columns."""

import re
from collections.abc import Iterator

from ssdserve.errors import SetupError
from ssdserve.models.bundle.manifest import ClassLabel
from ssdserve.models.importers.labels.files import LabelFile

_NO_CLASS = re.compile(r"_*(background|bg|none_of_the_above|unlabell?ed|unused)_*|n/a|\?*|-+")


def fit_labels(
    labels: LabelFile, columns: int, background: bool | None
) -> tuple[ClassLabel | None, ...]:
    """One entry a column. `background` is whether column 0 is one, or None if that is unknown."""
    for rows in _readings(labels, columns):
        if placed := _placed(rows, columns, background):
            return tuple(
                ClassLabel(column, name) if _is_class(name) else None
                for column, name in enumerate(placed)
            )
    raise SetupError(_misfit(labels, columns, background))


def _is_class(name: str) -> bool:
    return not _NO_CLASS.fullmatch(name.lower())


def _readings(labels: LabelFile, columns: int) -> Iterator[list[str]]:
    """Gaps in the ids, and empty lines, may or may not stand for columns; the count decides."""
    yield [name for name in labels.names.values() if name]
    if (last := max(labels.names, default=0)) <= columns:
        yield [labels.names.get(number, "") for number in range(last + 1)]


def _placed(rows: list[str], columns: int, background: bool | None) -> list[str] | None:
    if not any(map(_is_class, rows)):
        return None
    has_background_row = not _is_class(rows[0])
    # A model with no background may still leave its first column unused, as RetinaNet does.
    if len(rows) == columns and (has_background_row or not background):
        return rows
    if len(rows) == columns - 1 and not has_background_row and background is not False:
        return ["", *rows]
    # With a placeholder at each end, either could be the spare one, and a guess may shift them all.
    spare_first = has_background_row and _is_class(rows[-1])
    if len(rows) == columns + 1 and spare_first and background is not True:
        return rows[1:]
    return None


def _misfit(labels: LabelFile, columns: int, background: bool | None) -> str:
    rows = [name for name in labels.names.values() if name]
    count = len(rows) - bool(rows and not _is_class(rows[0]))
    model = {
        True: f"{columns - 1} classes and a background",
        False: f"{columns} classes",
        None: f"{columns} score columns, one of which may be a background",
    }[background]
    message = f"the label count does not fit: {labels.origin} has {count} classes"
    if labels.numbered:
        message += f" with ids up to {max(labels.names)}"
    message += f", but the model has {model}."
    if not any(map(_is_class, rows)):
        return f"{labels.origin} has only placeholders, and names no class"
    spare = background is not False or count < len(rows)  # a column that needs no class
    fewest, most = columns - spare, columns - (background is True)
    if len(rows) == columns + 1 and not (_is_class(rows[0]) or _is_class(rows[-1])):
        message += " Remove its first row or its last, whichever stands for no column."
    elif count > most:
        message += f" Remove {count - most} of its rows, or check that it is this model's."
        if background and count == len(rows) == columns:
            message += f" If {rows[0]!r} is the background, call it `background`."
    elif count < fewest:
        message += (
            f" Add {fewest - count} more; write ??? in the place of each column that is not used. "
            "If that is the first, as in torchvision's detectors, start with `background`."
        )
    else:
        message += f" Remove its row {rows[0]!r}: with so many classes there is no background."
    return message
