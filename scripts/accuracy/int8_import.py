"""`ssdserve import --precision int8`: calibrates on half of the photos, and checks on the rest."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.cpu import CpuRunner
from ssdserve.models.importers import agreement
from ssdserve.models.importers.source import Found, Heads
from ssdserve.models.quantisation.quantise import quantise
from ssdserve.scripts.accuracy.import_check import detections_of, network_input, read_pictures

LEAST_PHOTOS, MOST_PHOTOS = 16, 64
_ENOUGH_BOXES = 10
_TOLERANCE = agreement.Tolerance(iou=0.7, score=0.15, least_score=0.3, expected=0.8)
_LEAST_SHARE = 0.65
_LEAST_SCORE = 0.1  # of a box that may be the match of one that counts


def choose_photos(paths: Sequence[str]) -> list[str]:
    """Spread evenly over all that were given. Those at even places calibrate."""
    paths = list(dict.fromkeys(paths))
    if len(paths) < LEAST_PHOTOS:
        raise SetupError(
            f"int8 needs --photos with at least {LEAST_PHOTOS} photos like those that it will see, "
            f"and got {len(paths)}. They need no labels, and {MOST_PHOTOS} are best."
        )
    count = min(len(paths), MOST_PHOTOS)
    return [paths[index * len(paths) // count] for index in range(count)]


def to_int8(
    bundle: Bundle, photos: Sequence[str], check: bool, show: Callable[[str], None]
) -> Bundle:
    images = [network_input(bundle.manifest.input, each) for each in read_pictures(photos)]
    calibrating, checking = images[::2], images[1::2]
    show(f"Calibrating for int8 on {len(calibrating)} photos, which can take a few minutes.")
    result = quantise(bundle, calibrating)
    show(
        f"In int8: {result.int8_layers} of {result.layers} layers with weights, "
        f"which do {result.int8_share:.0%} of their arithmetic. The rest stay in fp16."
    )
    if check:
        show(_verdict(_compare(bundle, result.simulated, checking)))
    return result.bundle


def _compare(exact: Bundle, rounded: Bundle, images: Sequence[np.ndarray]) -> agreement.Agreement:
    manifest = exact.manifest
    options = msgspec.structs.replace(manifest.defaults, min_score=_LEAST_SCORE)
    thresholds = np.array([_LEAST_SCORE if e else np.inf for e in manifest.classes], np.float32)

    def answers(bundle: Bundle) -> list[Found]:
        runner = CpuRunner(bundle, threads=0)
        outputs = (runner.run(image[None]) for image in images)
        heads = (Heads(boxes[0], scores[0], manifest.head) for boxes, scores in outputs)
        return [detections_of(each, exact.anchors, options, thresholds) for each in heads]

    pairs = zip(answers(exact), answers(rounded), strict=True)
    return agreement.compare(pairs, options, _TOLERANCE)


def _verdict(found: agreement.Agreement) -> str:
    unwritten = "Nothing was written; --no-check writes it all the same."
    if found.boxes < _ENOUGH_BOXES:
        raise SetupError(
            f"the model finds only {found.boxes} boxes in {found.pictures} of your photos, too few "
            f"to calibrate or check int8. Give --photos that show its classes. {unwritten}"
        )
    figures = (
        f"{found.matched} of {found.boxes} boxes ({found.share:.1%}) in int8 agree with the float "
        f"network on {found.pictures} other photos, at IoU {_TOLERANCE.iou} and within "
        f"{_TOLERANCE.score} in score."
    )
    if found.share < _LEAST_SHARE:
        raise SetupError(f"only {figures} Serve this model in fp16. {unwritten}")
    if not found.passes:
        return f"WARNING: only {figures} Measure it with `ssdserve evaluate` before you rely on it."
    return f"Checked: {figures}"
