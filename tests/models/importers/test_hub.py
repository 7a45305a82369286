"""The catalogue's DETR, fetched from the Hugging Face Hub as a user would."""

import json

import pytest

from ssdserve import Detector
from ssdserve.models.catalogue import fetching
from tests.support.material import shared
from tests.video.scoring import iou


@pytest.mark.long
def test_detr_is_fetched_imported_and_finds_the_annotated_giraffes(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("timm")
    annotations = json.loads(shared("coco/instances.json").read_text())["annotations"]
    truth = [each["bbox"] for each in annotations if each["image_id"] == 79565]
    monkeypatch.setenv(fetching.CACHE_VARIABLE, str(tmp_path))
    with Detector("detr_resnet50", use_gpu="no") as detector:
        (result,) = detector.detect(shared("coco/images/000000079565.jpg"))
    assert result.labels == ["giraffe"] * len(truth)
    for x, y, width, height in truth:
        assert max(iou(box, (x, y, x + width, y + height)) for box in result.boxes) > 0.8
