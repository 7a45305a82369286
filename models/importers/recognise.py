"""Tells the kind of a model file by its content, and hands it to that kind's reader."""

import shlex
import zipfile
from collections.abc import Callable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ssdserve.errors import SetupError
from ssdserve.models.bundle_check import check_self_contained
from ssdserve.models.importers import graph
from ssdserve.models.importers.onnx_heads import read_onnx_heads
from ssdserve.models.importers.settings import ImportSettings
from ssdserve.models.importers.source import Source, not_an_ssd
from ssdserve.models.importers.tf_export import read_tf_export
from ssdserve.models.importers.tflite_model import read_tflite_model

_KINDS = "ssdserve imports TFLite files, ONNX files and torchvision checkpoints"
_HEAD_FLAGS = "anchors", "boxes", "box_order", "variances", "activation"
_TF_OUTPUTS = "detection_boxes:0,detection_scores:0,detection_classes:0,num_detections:0"


def _read_tflite(_path: Path, data: bytes, settings: ImportSettings) -> Source:
    settings.refuse("a TFLite file tells that itself", *_HEAD_FLAGS, "size", "num_classes")
    return read_tflite_model(data, settings)


# Each format's test of a file, and its reader. Checkpoints and ONNX come after these.
_READERS: list[
    tuple[Callable[[Path, bytes], bool], Callable[[Path, bytes, ImportSettings], Source]]
] = [
    (lambda _path, data: data[4:8] == b"TFL3", _read_tflite),
]


def read_source(path: Path, settings: ImportSettings) -> Source:
    if path.is_dir() or path.name == "saved_model.pb":
        raise _about_folder(path if path.is_dir() else path.parent)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    for recognises, read in _READERS:
        if recognises(path, data):
            return read(path, data, settings)
    if _is_checkpoint(path, data):
        settings.refuse("torchvision fixes that", *_HEAD_FLAGS, "fit")
        return _read_checkpoint(path, settings)
    model = _load_onnx(path, data)
    settings.refuse("an ONNX file tells that itself", "num_classes")
    if any(node.op_type == "NonMaxSuppression" for node in graph.all_nodes(model.graph)):
        settings.refuse("the graph tells that itself", *_HEAD_FLAGS, "size", "fit", "mean", "std")
        return read_tf_export(model)
    return read_onnx_heads(model, settings)


def _is_checkpoint(path: Path, data: bytes) -> bool:
    """A pickle, bare or in a zip archive."""
    if not data.startswith(b"PK\3\4"):
        return data.startswith(b"\x80")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile as error:
        raise SetupError(f"{path} is damaged or cut short") from error
    if not any(name.endswith("data.pkl") for name in names):
        raise SetupError(f"{path} is an archive: unpack it, and import the model inside")
    return True


def _read_checkpoint(path: Path, settings: ImportSettings) -> Source:
    try:
        from ssdserve.models.importers.torchvision_model import read_torchvision
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{path} is a PyTorch checkpoint, and importing one needs {error.name}: "
            "pip install 'ssdserve[torch]'. Serving the bundle does not."
        ) from error
    return read_torchvision(path, settings)


def _load_onnx(path: Path, data: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.opset_import):
        raise _about_file(path, data)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))  # it stays inside that folder
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise SetupError(f"cannot read the weights that {path} keeps beside it: {error}") from error
    check_self_contained(model)
    kinds = {node.op_type for node in graph.all_nodes(model.graph)}
    if unknown := sorted(kind for kind in kinds if not onnx.defs.has(kind)):
        raise SetupError(f"unsupported operator {', '.join(unknown)}")
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise not_an_ssd(f"it has {len(inputs)} inputs, not one image")
    return graph.cut(model, inputs, [value.name for value in model.graph.output])


def _about_folder(folder: Path) -> SetupError:
    for saved in (folder, folder / "saved_model"):
        if (saved / "saved_model.pb").exists():
            return _convert_first(f"{saved} is a SavedModel", "--saved-model", str(saved))
    return SetupError(f"{folder} is a folder: name the model file in it. {_KINDS}.")


def _about_file(path: Path, data: bytes) -> SetupError:
    if path.suffix == ".pb":
        flags = "--graphdef", str(path), "--inputs", "image_tensor:0", "--outputs", _TF_OUTPUTS
        return _convert_first(f"{path} looks like a frozen TensorFlow graph", *flags)
    if data.startswith(b"version https://git-lfs"):
        return SetupError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull`")
    return SetupError(f"{path} is not a model file, or is cut short. {_KINDS}.")


def _convert_first(what: str, *flags: str) -> SetupError:
    command = shlex.join(["python", "-m", "tf2onnx.convert", *flags])
    return SetupError(
        f"{what}. Convert it to ONNX, then import model.onnx:\n"
        f"  pip install tensorflow tf2onnx\n  {command} --opset 13 --output model.onnx"
    )
