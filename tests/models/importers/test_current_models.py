"""Today's trained detectors: their mAP through the server, beside their publishers' own steps."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from ssdserve.models.catalogue.coco_labels import COCO_LABELS
from tests.models.importers import publishers, references
from tests.models.importers.harness import imported, pixels_of, served_rows, serving
from tests.models.importers.test_real_models import mean_average_precision
from tests.support import material

THRESHOLD = 0.02
CATEGORIES = np.array([at for at, name in enumerate(COCO_LABELS) if at and name.strip("?")])


def yolo(decode, iou):
    steps = publishers.Steps(decode, iou, 0, 255, fill=114, best_class=bool(iou))
    return lambda path: steps.reference(path, (640, 640), THRESHOLD)


def decode_end_to_end(outputs, _size):
    rows = outputs[0][0]
    return publishers.listed(rows[:, :4], rows[:, 4], rows[:, 5])


def deim(path):
    model = references.session(path)

    def run(pixels):
        image = np.float32(Image.fromarray(pixels).resize((416, 416), Image.BILINEAR)) / 255
        feed = {"images": image.transpose(2, 0, 1)[None], "orig_target_sizes": np.int64([[1, 1]])}
        labels, boxes, scores = (each[0] for each in model.run(["labels", "boxes", "scores"], feed))
        return references.rows(boxes, scores, labels)[scores > THRESHOLD]

    return run


MODELS = {
    "yolov8n": (yolo(publishers.decode_yolov8, 0.7),),
    "yolo26n": (yolo(decode_end_to_end, None),),
    "deimv2": (deim, "--labels", "coco"),
}


def by_category(rows):
    return np.column_stack([rows[:, :5], CATEGORIES[rows[:, 5].astype(int)]])


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_map_is_the_references(name, tmp_path):
    (source,) = material.shared(f"models/current/{name}").glob("*.onnx")
    reference, *flags = MODELS[name]
    imported(source, tmp_path / name, *flags, "--no-check")
    photos = material.photos()
    with ThreadPoolExecutor(4) as pool:
        expected = pool.map(reference(source), map(pixels_of, photos))
        with serving(tmp_path / name, "yes") as client:
            found = served_rows(client, photos, name, min_score=THRESHOLD)
    theirs, ours = (mean_average_precision(photos, map(by_category, x)) for x in (expected, found))
    print(f"{name}: mAP {ours:.2f}, and the reference's {theirs:.2f}, on {len(photos)} photos")
    assert theirs > 25
    assert ours == pytest.approx(theirs, abs=0.3)
