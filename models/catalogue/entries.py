"""The catalogue: where each model is published, how it is imported, and how good it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ssdserve.models.catalogue.coco_labels import COCO_LABELS
from ssdserve.models.catalogue.fetching import Download, File, Member, Wheel

DEFAULT_MODEL = "ssd_mobilenet_v1_coco"


@dataclass(frozen=True)
class Entry:
    summary: str
    licence: str
    accuracy: str  # † marks the publisher's figure
    source: File
    labels: File | tuple[str, ...] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # other fields of ImportSettings
    graph: File | None = None
    beside: tuple[File, ...] = ()  # that the import finds in the source's folder
    extra: str = ""  # that the import needs, named for its package


_MOBILENET_ZIP = Download(
    "https://storage.googleapis.com/download.tensorflow.org/models/tflite/"
    "coco_ssd_mobilenet_v1_1.0_quant_2018_06_29.zip",
    "a809cd290b4d6a2e8a9d5dad076e0bd695b8091974e0eed1052b480b2f21b6dc",
)
_MEDIAPIPE = Wheel(
    "mediapipe-0.10.21-cp312-cp312-manylinux_2_28_x86_64.whl",
    "956eb1ebc275c629e61b085b2cab89c3a5b9e93bad1bb107348d98dafb5a4bb5",
)
_VOC_LABELS = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)


def _yolox(size: str, accuracy: str, sha256: str) -> Entry:
    release = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
    source = Download(f"{release}/yolox_{size}.onnx", sha256)
    pixels = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0), "bgr": True}
    return Entry("80 COCO classes", "Apache-2.0", accuracy, source, COCO_LABELS, pixels)


def _detr(file: str, sha256: str) -> Download:
    revision = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
    url = f"https://huggingface.co/facebook/detr-resnet-50/resolve/{revision}/{file}"
    return Download(url, sha256, saved_as=f"detr-resnet-50/{file}")


CATALOGUE = {
    DEFAULT_MODEL: Entry(
        "80 COCO classes",
        "Apache-2.0",
        "20.0 mAP",
        Member(
            _MOBILENET_ZIP,
            "detect.tflite",
            "e4b118e5e4531945de2e659742c7c590f7536f8d0ed26d135abcfe83b4779d13",
        ),
        Member(
            _MOBILENET_ZIP,
            "labelmap.txt",
            "c7e79c855f73cbba9f33d649d60e1676eb0a974021a41696d1ac0d4b7f7e0211",
        ),
    ),
    "yolox_nano": _yolox(
        "nano", "25.8 mAP†", "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d"
    ),
    "yolox_tiny": _yolox(
        "tiny", "32.8 mAP†", "427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7"
    ),
    "yolox_s": _yolox(
        "s", "40.5 mAP†", "c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063"
    ),
    "detr_resnet50": Entry(
        "80 COCO classes",
        "Apache-2.0",
        "42.0 mAP†",
        _detr(
            "model.safetensors", "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"
        ),
        COCO_LABELS,
        beside=(
            _detr(
                "config.json", "e7bcf3992363f27717a863f14b193140ad2e41d4338ee012730e58a92cae17e6"
            ),
            _detr(
                "preprocessor_config.json",
                "0673fea2a6d3cf92cdbab3c7426c0ecdf8a4729a2a4d5199033dcd66a2b8759b",
            ),
        ),
        extra="transformers",
    ),
    "ssd_mobilenet_v1_12": Entry(
        "80 COCO classes",
        "see its model card",
        "23.0 mAP†",
        Download(
            "https://huggingface.co/onnxmodelzoo/ssd_mobilenet_v1_12/resolve/"
            "019281f3fcb151a90e491f3b2f0273f9f31bd6be/ssd_mobilenet_v1_12.onnx",
            "b8fba5e404077d4048d27fcd1667e85e27e192eb9bf51e696c46a3acd7d21058",
        ),
        COCO_LABELS,
    ),
    "ssd300_vgg16": Entry(
        "80 COCO classes",
        "see torchvision",
        "25.1 mAP†",
        Download("https://download.pytorch.org/models/ssd300_vgg16_coco-b556d3b4.pth", "b556d3b4"),
        COCO_LABELS,
        extra="torch",
    ),
    "ssdlite320_mobilenet_v3_large": Entry(
        "80 COCO classes",
        "see torchvision",
        "21.3 mAP†",
        Download(
            "https://download.pytorch.org/models/ssdlite320_mobilenet_v3_large_coco-a79551df.pth",
            "a79551df",
        ),
        COCO_LABELS,
        extra="torch",
    ),
    "mobilenet_ssd": Entry(
        "20 VOC classes",
        "MIT",
        "72.7 VOC†",
        Download(
            "https://storage.openvinotoolkit.org/repositories/open_model_zoo/public/2021.4/"
            "mobilenet-ssd/MobileNetSSD_deploy.caffemodel",
            "761c86fbae3d8361dd454f7c740a964f62975ed32f4324b8b85994edec30f6af",
        ),
        _VOC_LABELS,
        {"mean": (127.5, 127.5, 127.5), "std": (127.5, 127.5, 127.5)},
        Download(
            "https://github.com/chuanqi305/MobileNet-SSD/raw/"
            "ba00fc987b3eb0ba87bb99e89bf0298a2fd10765/MobileNetSSD_deploy.prototxt",
            "e781559c4f5beaec2a486ccd952af5b6fa408e9498761bf5f4fb80b4e9f0d25e",
        ),
    ),
    "ultraface": Entry(
        "faces",
        "MIT",
        "69.8 WIDER†",
        Download(
            "https://raw.githubusercontent.com/Linzaer/"
            "Ultra-Light-Fast-Generic-Face-Detector-1MB/"
            "dffdddda9794a50607cba8f318507a28c1c27cab/models/onnx/version-RFB-320.onnx",
            "34cd7e60aeff28744c657de7a3dc64e872d506741de66987f3426f2b79f88017",
        ),
        ("background", "face"),
        {
            "mean": (127.0, 127.0, 127.0),
            "std": (128.0, 128.0, 128.0),
            "min_score": 0.7,
            "iou_threshold": 0.3,
            "nms_topk": 200,
        },
    ),
    "yunet": Entry(
        "faces, with 5 landmarks",
        "MIT",
        "86.6 WIDER†",
        Download(
            "https://huggingface.co/opencv/face_detection_yunet/resolve/main/"
            "face_detection_yunet_2023mar.onnx",
            "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
        ),
        ("face",),
    ),
    "blazeface": Entry(
        "near faces, with 6 landmarks",
        "Apache-2.0",
        "",
        Member(
            _MEDIAPIPE,
            "mediapipe/modules/face_detection/face_detection_short_range.tflite",
            "bbff11cebd1eb27a1e004cae0b0e63ec8c551cbf34a4451148b4908b8db3eca8",
        ),
    ),
    "blazeface_full": Entry(
        "faces, with 6 landmarks",
        "Apache-2.0",
        "",
        Member(
            _MEDIAPIPE,
            "mediapipe/modules/face_detection/face_detection_full_range_sparse.tflite",
            "2c3728e6da56f21e21a320433396fb06d40d9088f2247c05e5635a688d45dfe1",
        ),
    ),
}

# For the network alone: images a second on an H100 in batches of 64, and milliseconds an image on
# one AMD EPYC core. docs/models.md says how they were measured.
SPEEDS: dict[str, tuple[int, float]] = {
    DEFAULT_MODEL: (150_000, 22),
    "yolox_nano": (58_000, 24),
    "yolox_tiny": (33_000, 110),
    "yolox_s": (11_000, 380),
    "detr_resnet50": (3_000, 1400),
    "ssd_mobilenet_v1_12": (110_000, 43),
    "ssd300_vgg16": (7_800, 920),
    "ssdlite320_mobilenet_v3_large": (57_000, 20),
    "mobilenet_ssd": (110_000, 38),
    "ultraface": (260_000, 4.0),
    "yunet": (44_000, 28),
    "blazeface": (290_000, 2.8),
    "blazeface_full": (120_000, 6.6),
}
