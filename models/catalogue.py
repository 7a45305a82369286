"""Models that can be asked for by name: where each is published, and how it is imported."""

import atexit
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from msgspec.structs import replace

from ssdserve.errors import SetupError
from ssdserve.models.bundle_store import MANIFEST, encode_manifest, load_bundle, save_bundle
from ssdserve.models.coco_labels import COCO_LABELS
from ssdserve.models.fetching import Download, File, Member, Wheel, cache_folder, fetch
from ssdserve.models.manifest import FORMAT_VERSION, decode_manifest
from ssdserve.whole_file import staged

DEFAULT_MODEL = "ssd_mobilenet_v1_coco"
_RAISED_DEFAULTS = {"min_score": (0.3, 0.5), "max_detections": (10, 100)}  # from, to

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    summary: str
    licence: str
    source: File
    labels: File | tuple[str, ...] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # other fields of ImportSettings


_MOBILENET_ZIP = Download(
    "https://storage.googleapis.com/download.tensorflow.org/models/tflite/"
    "coco_ssd_mobilenet_v1_1.0_quant_2018_06_29.zip",
    "a809cd290b4d6a2e8a9d5dad076e0bd695b8091974e0eed1052b480b2f21b6dc",
)

CATALOGUE = {
    DEFAULT_MODEL: Entry(
        "80 COCO classes; Google's SSD-MobileNet-v1 (0.75), 300×300",
        "Apache-2.0",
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
    "ssd_mobilenet_v1_12": Entry(
        "80 COCO classes; the ONNX Model Zoo's SSD-MobileNet-v1, 300×300",
        "see its model card",
        Download(
            "https://huggingface.co/onnxmodelzoo/ssd_mobilenet_v1_12/resolve/"
            "019281f3fcb151a90e491f3b2f0273f9f31bd6be/ssd_mobilenet_v1_12.onnx",
            "b8fba5e404077d4048d27fcd1667e85e27e192eb9bf51e696c46a3acd7d21058",
        ),
        COCO_LABELS,
    ),
    "ssd300_vgg16": Entry(
        "80 COCO classes; torchvision's, 300×300; importing needs torch",
        "see torchvision",
        Download("https://download.pytorch.org/models/ssd300_vgg16_coco-b556d3b4.pth", "b556d3b4"),
        COCO_LABELS,
    ),
    "ssdlite320_mobilenet_v3_large": Entry(
        "80 COCO classes; torchvision's, 320×320; importing needs torch",
        "see torchvision",
        Download(
            "https://download.pytorch.org/models/ssdlite320_mobilenet_v3_large_coco-a79551df.pth",
            "a79551df",
        ),
        COCO_LABELS,
    ),
    "ultraface": Entry(
        "faces; UltraFace RFB-320, 320×240",
        "MIT",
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
    "blazeface": Entry(
        "faces near the camera; MediaPipe's BlazeFace, 128×128",
        "Apache-2.0",
        Member(
            Wheel(
                "mediapipe-0.10.21-cp312-cp312-manylinux_2_28_x86_64.whl",
                "956eb1ebc275c629e61b085b2cab89c3a5b9e93bad1bb107348d98dafb5a4bb5",
            ),
            "mediapipe/modules/face_detection/face_detection_short_range.tflite",
            "bbff11cebd1eb27a1e004cae0b0e63ec8c551cbf34a4451148b4908b8db3eca8",
        ),
    ),
}


def resolve_model(name_or_path: str | None) -> Path:
    """The folder meant by a path, a catalogue name or None, fetching and importing if need be."""
    name = name_or_path or DEFAULT_MODEL
    path = Path(name).expanduser()
    if name in CATALOGUE and not (path / MANIFEST).is_file():
        return install(name)
    if not path.exists():
        raise SetupError(
            f"{name} is neither a folder nor a model of the catalogue: {', '.join(CATALOGUE)}"
        )
    return path


def bundle_folder(name: str) -> Path:
    return cache_folder() / "models" / name


def is_installed(name: str) -> bool:
    return (bundle_folder(name) / MANIFEST).is_file()


def install(name: str) -> Path:
    if is_installed(name):
        return _with_todays_defaults(bundle_folder(name))
    from ssdserve.models.importers import ImportSettings, import_model  # slow to load

    entry = CATALOGUE[name]
    source = fetch(entry.source)
    labels = fetch(entry.labels) if isinstance(entry.labels, File) else entry.labels
    log.info("importing %s", name)
    bundle = import_model(source, ImportSettings(name=name, labels=labels, **entry.settings))
    try:
        save_bundle(bundle, bundle_folder(name))
    except SetupError:
        if not is_installed(name):  # else another process got there first
            raise
    return _with_todays_defaults(bundle_folder(name))


def _with_todays_defaults(folder: Path) -> Path:
    """Raises the defaults of a copy that was cached in format 1, but not any that were edited."""
    try:
        manifest = decode_manifest((folder / MANIFEST).read_bytes())
    except (OSError, SetupError):
        return folder  # loading it says what is wrong
    changes = {
        name: today
        for name, (old, today) in _RAISED_DEFAULTS.items()
        if getattr(manifest.defaults, name) == old
    }
    if manifest.format_version > 1 or not changes:
        return folder
    defaults = replace(manifest.defaults, **changes)
    text = encode_manifest(replace(manifest, format_version=FORMAT_VERSION, defaults=defaults))
    if not os.access(folder, os.W_OK):  # such as a cache in a container's image
        scratch = Path(mkdtemp(prefix="ssdserve-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        save_bundle(load_bundle(folder), scratch / folder.name)
        folder = scratch / folder.name
    with staged(folder / MANIFEST) as temporary:
        temporary.write_bytes(text)
    log.info("%s now defaults to %s", manifest.name, changes)
    return folder
