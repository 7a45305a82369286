"""An import's settings as command-line flags."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from ssdserve.models.catalogue.coco_labels import COCO_LABELS
from ssdserve.options import NmsMode
from ssdserve.schema.model_spec import MAX_KEYPOINTS, MAX_SIDE, BoxForm


def _numbers(text: str, counts: tuple[int, ...], example: str, positive: bool) -> tuple[float, ...]:
    """Repeated, where fewer are given, up to the largest of `counts`."""
    try:
        values = [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        values = []
    if len(values) not in counts or not all(map(math.isfinite, values)):
        raise click.BadParameter(f"write it as {example}")
    if positive and min(values) <= 0:
        raise click.BadParameter("it must be above 0")
    return tuple(value for value in values for _ in range(max(counts) // len(values)))


def _levels(_context: Any, flag: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    example = "127.5, or for R, G and B as 123,117,104"
    if text is None:
        return None
    levels = _numbers(text, (1, 3), example, flag.name == "std")
    # The check would pass such a bundle, since the source gets the same wrong input.
    if flag.name == "std" and min(levels) < 1:
        raise click.BadParameter(
            "it is in pixel levels, so at least 1. If your --mean and --std are for pixels in "
            "0 to 1, as PyTorch's are, multiply both by 255."
        )
    return levels


def _colour(_context: Any, _flag: Any, text: str | None) -> tuple[int, ...] | None:
    example = "114, or for R, G and B as 123,117,104, in whole levels of 0 to 255"
    if text is None:
        return None
    levels = _numbers(text, (1, 3), example, positive=False)
    if not set(levels) <= set(range(256)):
        raise click.BadParameter(f"write it as {example}")
    return tuple(map(int, levels))


def _variances(_context: Any, _flag: Any, text: str | None) -> tuple[float, ...] | None:
    example = "0.1,0.2 (centre, size), or 0.1,0.1,0.2,0.2 (x, y, w, h)"
    return None if text is None else _numbers(text, (2, 4), example, positive=True)


def _size(_context: Any, _flag: Any, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,4})(?:[xX×](\d{1,4}))?", text)
    size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < min(size) <= max(size) <= MAX_SIDE:
        raise click.BadParameter(f"write it as 320x240, with sides of 1 to {MAX_SIDE}")
    return size


def _labels(_context: Any, _flag: Any, text: str | None) -> Path | tuple[str, ...] | None:
    if text is None:
        return None
    return COCO_LABELS if text == "coco" and not Path(text).is_file() else Path(text)


def _choice(flag: str, choices: tuple[str, ...], text: str) -> Callable[[Any], Any]:
    return click.option(flag, type=click.Choice(choices), help=text)


_SHARE = click.FloatRange(0, 1)
_FLAGS = (
    click.option("--name", help="The name that requests use.  [default: that of --out]"),
    click.option(
        "--graph",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A .prototxt or a symbol file.  [default: the one beside SOURCE]",
    ),
    click.option(
        "--labels", metavar="FILE", callback=_labels, help="The class names, or the word coco."
    ),
    click.option(
        "--mean", metavar="LEVELS", callback=_levels, help="Taken from pixels (0 to 255)."
    ),
    click.option("--std", metavar="LEVELS", callback=_levels, help="Then divides them."),
    click.option("--bgr/--rgb", default=None, help="Which colour the network takes first."),
    click.option(
        "--size", metavar="WxH", callback=_size, help="The input, if the file fixes none."
    ),
    _choice("--fit", ("stretch", "letterbox"), "How a photo fills the input."),
    click.option("--fill", metavar="LEVELS", callback=_colour, help="A letterbox's colour."),
    _choice("--placement", ("centre", "top_left"), "A photo's place in a letterbox."),
    click.option(
        "--anchors",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A table of anchors, or a prior-box specification.",
    ),
    _choice("--boxes", get_args(BoxForm), "What a box's four numbers are."),
    _choice("--box-order", ("xy", "yx"), "Which axis comes first in a box."),
    click.option("--variances", metavar="C,S", callback=_variances, help="The offsets' scales."),
    _choice("--activation", ("none", "sigmoid", "softmax"), "What its scores still need."),
    click.option(
        "--keypoints", type=click.IntRange(0, MAX_KEYPOINTS), help="How many it gives with a box."
    ),
    click.option(
        "--num-classes", type=click.IntRange(2), help="A checkpoint's, with the background."
    ),
    click.option(
        "--min-score", type=_SHARE, help="The default for requests, as are the next four."
    ),
    click.option("--iou-threshold", type=_SHARE),
    click.option("--max-detections", type=click.IntRange(1)),
    click.option("--nms", type=click.Choice(get_args(NmsMode))),
    click.option("--nms-topk", type=click.IntRange(0)),
    _choice(
        "--precision",
        ("fp16", "fp32", "int8"),
        "On the GPU; int8 needs --photos.  [default: fp16, if it suits the network]",
    ),
)


def import_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds a flag for each field of ImportSettings."""
    for flag in reversed(_FLAGS):
        function = flag(function)
    return function
