"""Published detectors with seeded weights, for benchmarks and tests that cannot download them.

    python -m ssdserve.scripts.data.seeded FOLDER [NAME]...

Their boxes mean nothing, but their layers, and so their speed, are those of the trained models.
All need torch, the transformers need transformers, the YOLOs need ultralytics, and none needs a
network.
"""

from pathlib import Path

import onnx
import torch

from ssdserve.models.bundle import Bundle
from ssdserve.models.catalogue.coco_labels import COCO_LABELS
from ssdserve.models.importers import ImportSettings, import_model
from ssdserve.models.importers.pytorch.export import BoxesAndLogits, to_onnx
from ssdserve.models.importers.pytorch.torchvision_model import RawHeads
from ssdserve.scripts.data.seeded.ssd import SSD_INPUT, seeded_ssd
from ssdserve.scripts.data.seeded.transformer import TRANSFORMERS, input_of, seeded_transformer
from ssdserve.scripts.data.seeded.yolo import as_exported, seeded_yolo
from ssdserve.scripts.data.seeded.yolox import YOLOX_INPUT, seeded_yolox

YOLOS = "yolov8n", "yolo11n", "yolo11s", "yolo12n", "yolo26n", "yolo26s"
NAMES = *TRANSFORMERS, *YOLOS, "yolox_s", "ssd300_vgg16"
SOURCE = "source.onnx"


def seeded_module(name: str) -> torch.nn.Module:
    """The network of `seeded_bundle`, as a function of normalised images [batch, 3, h, w]."""
    if name in YOLOS:
        return as_exported(seeded_yolo(name, Path()))
    if name in TRANSFORMERS:
        return BoxesAndLogits(seeded_transformer(*TRANSFORMERS[name])).eval()
    return seeded_yolox() if name == "yolox_s" else RawHeads(seeded_ssd()).eval()


def seeded_bundle(name: str, folder: Path) -> Bundle:
    """Leaves the network in `folder` as SOURCE, exported for one image as its users would."""
    source = folder / SOURCE
    if name in YOLOS:
        yolo = seeded_yolo(name, folder)
        end_to_end = {"nms": False} if name.startswith("yolo26") else {}
        Path(yolo.export(format="onnx", simplify=False, **end_to_end)).rename(source)
        return import_model(source, ImportSettings(name=name))
    if name == "yolox_s":
        _export(seeded_yolox(), YOLOX_INPUT.width, ["output"], source)
        return import_model(source, ImportSettings(name=name, labels=COCO_LABELS))
    if name == "ssd300_vgg16":
        _export(RawHeads(model := seeded_ssd()), SSD_INPUT.width, ["boxes", "scores"], source)
        torch.save(model.state_dict(), weights := folder / "weights.pth")
        return import_model(weights, ImportSettings(name=name, labels=COCO_LABELS))
    spec = input_of(*TRANSFORMERS[name][:2])
    _export(seeded_module(name), spec.width, ["pred_boxes", "logits"], source)
    settings = ImportSettings(name=name, labels=COCO_LABELS, mean=spec.mean, std=spec.std)
    return import_model(source, settings)


def _export(module: torch.nn.Module, side: int, outputs: list[str], path: Path) -> None:
    onnx.save(to_onnx(module, torch.zeros(1, 3, side, side), outputs), path)
