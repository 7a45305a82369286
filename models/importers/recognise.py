"""Tells the kind of a model file by its content, and hands it to that kind's reader."""

import zipfile
import zlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ssdserve.errors import SetupError
from ssdserve.models.importers.caffe import reader as caffe
from ssdserve.models.importers.mxnet import reader as mxnet
from ssdserve.models.importers.onnx.reader import read_onnx
from ssdserve.models.importers.openvino import reader as openvino
from ssdserve.models.importers.other_formats import (
    about_archive,
    about_checkpoint,
    about_file,
    about_folder,
)
from ssdserve.models.importers.settings import HEAD_FLAGS, ImportSettings
from ssdserve.models.importers.source import Source
from ssdserve.models.importers.tflite import reader as tflite

HUB = "hf:"  # ahead of OWNER/NAME, or OWNER/NAME@REVISION

# Each can tell its own files and read them. Checkpoints and ONNX come after these.
_READERS = tflite, mxnet, openvino, caffe
_PICKLE_START = 2**16  # bytes, in which it names the classes of its model
_SAVED_FILES = "config.json", "model.safetensors", "pytorch_model.bin"


def default_name(path: Path) -> str:
    if str(path).startswith(HUB):
        return Path(str(path).removeprefix(HUB).partition("@")[0]).name
    folder = path if path.is_dir() else _saved_by_transformers(path)
    if graph := _graph_in(path):
        return graph.stem
    return folder.resolve().name if folder else path.stem


def read_source(path: Path, settings: ImportSettings) -> Source:
    if str(path).startswith(HUB) and not path.exists():
        name, _, revision = str(path).removeprefix(HUB).partition("@")
        return _read_transformers(name, revision or None, settings)
    if (folder := _saved_by_transformers(path)) is not None:
        return _read_transformers(str(folder.resolve()), None, settings)
    path = _graph_in(path) or path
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


def _graph_in(folder: Path) -> Path | None:
    """OpenVINO's, in a folder such as Ultralytics exports."""
    graphs = [each for each in folder.glob("*.xml") if each.with_suffix(".bin").is_file()]
    return graphs[0] if len(graphs) == 1 else None


def _saved_by_transformers(path: Path) -> Path | None:
    """The folder, given that or its configuration or its weights."""
    folder = path.parent if path.name in _SAVED_FILES and path.is_file() else path
    return folder if (folder / "config.json").is_file() else None


def _read_transformers(name: str, revision: str | None, settings: ImportSettings) -> Source:
    try:
        from ssdserve.models.importers.pytorch.transformers_model import read_transformers
    except ModuleNotFoundError as error:
        raise SetupError(
            f"importing {name} needs {error.name}: pip install '.[transformers]' in ssdserve's "
            "folder. Serving the bundle does not."
        ) from error
    return read_transformers(name, revision, settings)


def _is_checkpoint(path: Path, data: bytes) -> bool:
    """A pickle, bare or in a zip archive."""
    if not data.startswith(b"PK\3\4"):
        return data.startswith(b"\x80")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            with archive.open(next((n for n in names if n.endswith("data.pkl")), names[0])) as file:
                start = file.read(_PICKLE_START)
    except (zipfile.BadZipFile, IndexError, RuntimeError, zlib.error) as error:
        raise SetupError(f"{path} is damaged or cut short") from error
    if not any(name.endswith("data.pkl") for name in names) or any("/code/" in n for n in names):
        raise about_archive(path, names)
    if known := about_checkpoint(path, start):
        raise known
    return True


def _read_checkpoint(path: Path, settings: ImportSettings) -> Source:
    try:
        from ssdserve.models.importers.pytorch.torchvision_model import read_torchvision
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{path} is a PyTorch checkpoint, and importing one needs {error.name}: "
            "pip install '.[torch]' in ssdserve's folder. Serving the bundle does not."
        ) from error
    return read_torchvision(path, settings)
