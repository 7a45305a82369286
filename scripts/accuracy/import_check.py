"""An import's check: the source in its own runtime and the bundle, on the same pictures."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from ssdserve.errors import DetectError, SetupError
from ssdserve.limits import Limits
from ssdserve.models.engines.cpu import CpuRunner
from ssdserve.models.importers import Conversion, agreement
from ssdserve.models.importers.source import Found, Heads, RunSource
from ssdserve.models.multibox import cpu as multibox
from ssdserve.models.multibox.descriptors import RULE, Nms
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.network_input.cpu import host_input, turned
from ssdserve.preprocess.network_input.views import CORRECTIONS, Rect, target_of, view_record
from ssdserve.preprocess.pillow.decode import decode_on_host
from ssdserve.schema.model_spec import Defaults, InputSpec

# For a source with no threshold of its own: low, so that any picture gives boxes to compare.
_LEAST_SCORE = 0.02
_UNFLIPPED = False, False
_WHOLE_INPUT = (0, 0), (1, 1), (0, 0, 1, 1)  # a rule's origin, scale and window


def check_import(
    conversion: Conversion,
    run_source: RunSource,
    pictures: Iterable[np.ndarray],
    tolerance: agreement.Tolerance,
) -> agreement.Agreement:
    bundle, reference = conversion.bundle, conversion.reference
    options, runner = reference.defaults, CpuRunner(bundle, threads=0)

    def answers(picture: np.ndarray) -> tuple[Found, Found]:
        nonlocal options
        image = network_input(bundle.manifest.input, picture)
        boxes, scores = runner.run(image[None])
        ours = Heads(boxes[0], scores[0], bundle.manifest.head)
        if conversion.bgr:
            picture, image = picture[..., ::-1], image[::-1]
        theirs = run_source(picture, image)
        assert isinstance(theirs, Found | Heads)
        # A source with its own NMS knows no labels, so there placeholders compete too.
        barred = np.array([entry is None for entry in bundle.manifest.classes])
        if isinstance(theirs, Found):
            barred = np.arange(len(barred)) == conversion.background
        else:
            options = msgspec.structs.replace(options, min_score=_LEAST_SCORE)
        thresholds = np.where(barred, np.inf, options.min_score).astype(np.float32)
        rounded = reference.rounded_anchors
        anchors = bundle.anchors if rounded is None else rounded
        expected, found = (detections_of(x, anchors, options, thresholds) for x in (theirs, ours))
        # The file rounds its keypoints' anchors apart from those of its boxes.
        return expected if rounded is None else replace(expected, keypoints=None), found

    pairs, failure = [], None
    for picture in pictures:
        try:
            pairs.append(answers(picture))
        except SetupError as error:  # some graphs fail on a picture with no box, or with one
            failure = error
    if failure and not pairs:
        raise failure
    return agreement.compare(pairs, options, tolerance)


def network_input(spec: InputSpec, picture: np.ndarray) -> np.ndarray:
    size = picture.shape[1], picture.shape[0]
    whole = Rect(0, 0, *size)
    view = view_record(size, 1, whole, _UNFLIPPED, target_of(spec, whole))
    return host_input(spec, picture, np.frombuffer(view, VIEW.dtype)[0])


def read_pictures(paths: Sequence[str]) -> Iterator[np.ndarray]:
    """Upright uint8 [H, W, 3], as the server would see each photo."""
    for path in paths:
        try:
            image = decode_on_host(Path(path).read_bytes(), Limits(), allow_partial=False)
        except (OSError, DetectError) as error:
            raise SetupError(f"cannot check the import on {path}: {error}") from error
        yield turned(image.pixels, *CORRECTIONS[image.orientation])


def sample_pictures() -> Iterator[np.ndarray]:
    """The public-domain portrait that comes with matplotlib, at several sizes, and clouds."""
    with (files("matplotlib") / "mpl-data/sample_data/grace_hopper.jpg").open("rb") as file:
        portrait = Image.open(file).convert("RGB")
    yield np.asarray(portrait)
    random = np.random.default_rng(0)
    for side, places in ((400, 1), (260, 2), (200, 3), (150, 4), (0, 0)):
        clouds = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((640, 480))
        for place in range(places):
            small = portrait.resize((side * portrait.width // portrait.height, side))
            clouds.paste(small, (20 + 620 * place // places, int(random.integers(480 - side))))
        yield np.asarray(clouds)


def detections_of(
    answer: Found | Heads, anchors: np.ndarray, options: Defaults, thresholds: np.ndarray
) -> Found:
    """After NMS, and clipped to the input as the server clips."""
    if isinstance(answer, Heads):
        limits = options.max_detections, options.nms_topk, options.iou_threshold
        rule = np.frombuffer(
            RULE.pack(Nms[options.nms.upper()], *limits, *_WHOLE_INPUT), RULE.dtype
        )
        rows = multibox.detect(
            answer.head, anchors, answer.boxes, answer.scores, rule[0], thresholds
        )
        keypoints = rows["keypoints"] if answer.head.keypoints else None
        return Found(rows["box"], rows["score"], rows["column"], keypoints)
    return replace(answer, boxes=answer.boxes.clip(0, 1))
