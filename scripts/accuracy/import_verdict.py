"""What an import says of its check, and when it refuses to write the bundle."""

from collections.abc import Callable

from ssdserve.errors import SetupError
from ssdserve.models.importers import Conversion
from ssdserve.models.importers.agreement import FLOAT, QUANTISED, UNROUNDED, Agreement, Tolerance
from ssdserve.models.importers.source import RunSource
from ssdserve.scripts.accuracy.import_check import check_import, read_pictures, sample_pictures

_ENOUGH_BOXES = 10  # fewer neither pass an import nor refuse it


def verdict(conversion: Conversion, photos: list[str]) -> list[str]:
    """Lines for the user. Raises SetupError if most of the boxes disagree."""
    reference = conversion.reference

    def check(start: Callable[[], RunSource], tolerance: Tolerance) -> Agreement:
        pictures = read_pictures(photos) if photos else sample_pictures()
        return check_import(conversion, start(), pictures, tolerance)

    try:
        found = check(reference.start, QUANTISED if reference.quantised else FLOAT)
    except ModuleNotFoundError:
        return [f"Not checked against the source: that needs {reference.runtime}."]
    kind = "of your photos" if photos else "sample pictures"
    if reference.start_in_floats and not (found.passes and found.boxes):
        unrounded = check(reference.start_in_floats, UNROUNDED)
        if unrounded.passes and unrounded.boxes >= _ENOUGH_BOXES:
            return [
                _judged(unrounded, f"{reference.runtime} in floats", kind),
                f"Run as it is, the file agrees on only {found.matched} of {found.boxes} boxes, "
                "because it rounds and caps its values. The bundle computes in floats.",
            ]
    return [_judged(found, reference.runtime, kind)]


def _judged(found: Agreement, runtime: str, kind: str) -> str:
    pictures = f"{found.pictures} {kind}"
    if not found.boxes:
        return (
            f"Not checked: in {pictures}, neither {runtime} nor the bundle has a box that stands "
            "clear of the threshold and of the rest. Give --photos that show its classes."
        )
    figures = (
        f"{found.matched} of {found.boxes} boxes ({found.share:.1%}) agree with {runtime} on "
        f"{pictures}, at IoU {found.tolerance.iou} and within {found.tolerance.score} in score."
    )
    enough = found.boxes >= _ENOUGH_BOXES
    if found.passes:
        if enough:
            return f"Checked: {figures}"
        return f"Not checked, for want of boxes: {figures} Give --photos that show its classes."
    if enough and found.share < 0.5:
        raise SetupError(f"only {figures} Nothing was written; --no-check writes it all the same.")
    return f"WARNING: only {figures} Look at its boxes before you rely on them."
