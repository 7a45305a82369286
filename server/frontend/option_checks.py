"""Refuses options that are well formed, but do not suit this model or this server's limits."""

from collections.abc import Collection

from ssdserve.errors import invalid, quoted
from ssdserve.limits import Limits
from ssdserve.options import Options, is_tiled

_SPARE_LABELS = 256  # for repeats


def check_options(options: Options, labels: Collection[str], limits: Limits) -> None:
    if (options.max_detections or 0) > limits.max_detections:
        raise invalid(
            f"max_detections is {options.max_detections}; "
            f"it must be a whole number from 1 to {limits.max_detections}"
        )
    if len(options.labels or ()) > len(labels) + _SPARE_LABELS:
        raise invalid(f"labels has too many entries; the model's labels are {', '.join(labels)}")
    for label in (*(options.labels or ()), *dict(options.label_min_scores or ())):
        if label not in labels:
            known = ", ".join(labels)
            raise invalid(f"unknown label {quoted(label)}; the model's labels are {known}")
    if (tiles := options.tiles) and tiles.rows * tiles.columns > max(1, limits.max_crops - 1):
        raise invalid(
            f"too many tiles: {tiles.rows} x {tiles.columns}, and the limit is "
            f"{limits.max_crops - 1} beside the whole frame (--max-crops)"
        )
    if options.regions and is_tiled(options):
        raise invalid("give regions or tiles, not both")
    if (regions := len(options.regions or ())) > limits.max_crops:
        raise invalid(f"too many regions: {regions}; the limit is {limits.max_crops} (--max-crops)")
