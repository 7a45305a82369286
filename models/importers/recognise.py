"""Tells the kind of a model file by its content, and hands it to that kind's reader."""

import zipfile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ssdserve.errors import SetupError
from ssdserve.models.importers.caffe import reader as caffe
from ssdserve.models.importers.mxnet import reader as mxnet
from ssdserve.models.importers.onnx.reader import read_onnx
from ssdserve.models.importers.openvino import reader as openvino
from ssdserve.models.importers.other_formats import about_archive, about_file, about_folder
from ssdserve.models.importers.settings import HEAD_FLAGS, ImportSettings
from ssdserve.models.importers.source import Source
from ssdserve.models.importers.tflite import reader as tflite

# Each can tell its own files and read them. Checkpoints and ONNX come after these.
_READERS = tflite, mxnet, openvino, caffe


def read_source(path: Path, settings: ImportSettings) -> Source:
    if path.is_dir() or path.name == "saved_model.pb":
        raise about_folder(path if path.is_dir() else path.parent)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    for reader in _READERS:
        if reader.recognises(path, data):
            return reader.read(path, data, settings)
    if _is_checkpoint(path, data):
        settings.refuse("torchvision fixes that", *HEAD_FLAGS, "fit", "graph")
        return _read_checkpoint(path, settings)
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.opset_import):
        raise about_file(path, data)
    settings.refuse("an ONNX file holds its graph", "graph")
    return read_onnx(path, model, settings)


def _is_checkpoint(path: Path, data: bytes) -> bool:
    """A pickle, bare or in a zip archive."""
    if not data.startswith(b"PK\3\4"):
        return data.startswith(b"\x80")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile as error:
        raise SetupError(f"{path} is damaged or cut short") from error
    if not any(name.endswith("data.pkl") for name in names) or any("/code/" in n for n in names):
        raise about_archive(path, names)
    return True


def _read_checkpoint(path: Path, settings: ImportSettings) -> Source:
    try:
        from ssdserve.models.importers.pytorch.torchvision_model import read_torchvision
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{path} is a PyTorch checkpoint, and importing one needs {error.name}: "
            "pip install 'ssdserve[torch]'. Serving the bundle does not."
        ) from error
    return read_torchvision(path, settings)
