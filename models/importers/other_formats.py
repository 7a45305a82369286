"""Names the kinds of file that cannot be imported, and the way from each to one that can."""

import re
import shlex
from pathlib import Path

from ssdserve.errors import SetupError

_KINDS = "ssdserve imports ONNX, TFLite, OpenVINO, Caffe, MXNet, torchvision and transformers"
_TO_ONNX = "Export it to ONNX, and import that."
_FROM_ORIGINAL = "Import the model that it was made from."
_FROM_KERAS = "Export it to TFLite or ONNX, and import that."
# A pattern for the start of a file, what the file then is, and what to do.
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the model", "Run `git lfs pull`."),
    (rb"\s*<(!doctype )?html", "a web page, not the model", "Download the raw file."),
    (
        rb"\0{1,4}PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|.{257}ustar",
        "an archive",
        "Unpack it, and import the model inside.",
    ),
    (rb"\x89HDF", "a Keras HDF5 file", _FROM_KERAS),
    (rb"7767517\s", "an ncnn graph", _FROM_ORIGINAL),
    (rb"(#[^\n]*\n|\s)*\[net(work)?\]", "a Darknet configuration", _TO_ONNX),
    (rb"ftrt|ptrt", "a TensorRT engine", _FROM_ORIGINAL),
    (rb"RKNN", "an RKNN model", _FROM_ORIGINAL),
    (rb"\x01HEF", "a Hailo model", _FROM_ORIGINAL),
    (rb".{4}ORTM", "in ONNX Runtime's own format", _FROM_ORIGINAL),
    (rb".{4}ET\d\d", "an ExecuTorch program", _TO_ONNX),
    (
        rb'.{8}\{".{0,300}"(dtype|format)"',
        "a safetensors file, with weights and no graph",
        _TO_ONNX,
    ),
    (rb"\xff\xd8\xff|\x89PNG", "a picture", "Name the model file."),
]
# These formats have no signature.
_SUFFIXES = [
    (".weights", "Darknet weights", _TO_ONNX),
    (".pdmodel .pdiparams .pdparams", "a PaddlePaddle model", "Convert it with paddle2onnx."),
    (".mlmodel .mlpackage .mlmodelc", "a Core ML model", _FROM_ORIGINAL),
    (".engine .plan .trt .uff", "a TensorRT file", _FROM_ORIGINAL),
    (".mnn", "an MNN model", _FROM_ORIGINAL),
    (".tnnproto .tnnmodel", "a TNN model", _FROM_ORIGINAL),
    (".blob .dlc .kmodel .xmodel .om", "compiled for an accelerator", _FROM_ORIGINAL),
    (
        ".index .meta .ckpt .data-00000-of-00001",
        "part of a TensorFlow checkpoint",
        "Export it to TFLite or a SavedModel.",
    ),
    (".pbtxt .config", "a TensorFlow text file, with no weights", "Name the model file."),
]
_TF_OUTPUTS = "detection_boxes", "detection_scores", "detection_classes", "num_detections"


def about_folder(folder: Path) -> SetupError:
    if inside := sorted(each.name for each in folder.glob("*.tflite")):
        return SetupError(f"{folder} is a folder: name one of its files, such as {inside[0]}")
    for saved in (folder, folder / "saved_model"):
        if (saved / "saved_model.pb").exists():
            return _convert_first(f"{saved} is a SavedModel", "--saved-model", str(saved))
    if (folder / "network.onnx").exists() and (folder / "manifest.json").exists():
        return SetupError(f"{folder} is a bundle already: give it to --model")
    return _by_suffix(folder) or SetupError(
        f"{folder} is a folder: name the model file in it. {_KINDS}."
    )


def about_archive(path: Path, names: list[str]) -> SetupError:
    if any("/code/" in name for name in names):
        return _unsupported(path, "TorchScript, which holds code", _TO_ONNX)
    if "model.weights.h5" in names:
        return _unsupported(path, "a Keras file", _FROM_KERAS)
    return SetupError(f"{path} is an archive: unpack it, and import the model inside")


def about_checkpoint(path: Path, pickle: bytes) -> SetupError | None:
    """From the modules that the start of its pickle names. Nothing in it is run."""
    if b"ultralytics." in pickle:
        maker, export = "Ultralytics'", ["yolo", "export", f"model={path}", "format=onnx"]
    elif b"models.yolo" in pickle:
        maker = "YOLOv5's or a relative's"
        export = ["python", "export.py", "--weights", str(path), "--include", "onnx"]
    else:
        return None
    return SetupError(
        f"{path} is a checkpoint of {maker}, which only that code can load. Export it there, "
        f"and import the result:\n  {shlex.join(export)}\n"
        f"  {shlex.join(['ssdserve', 'import', str(path.with_suffix('.onnx'))])}"
    )


def about_file(path: Path, data: bytes) -> SetupError:
    if not data:
        return SetupError(f"{path} is empty")
    for pattern, what, advice in _SIGNATURES:
        if re.match(pattern, data[:4096], re.DOTALL | re.IGNORECASE):
            return _unsupported(path, what, advice)
    if _string(2, "Placeholder") in data:
        return _about_frozen_graph(path, data)
    if named := _by_suffix(path):
        return named
    if path.suffix == ".onnx" or re.match(rb"\x08[\x03-\x10][\x12\x3a]", data):
        return SetupError(f"{path} is cut short or damaged, if it is an ONNX file")
    return SetupError(f"{path} is not a model file that ssdserve knows, or is cut short. {_KINDS}.")


def _by_suffix(path: Path) -> SetupError | None:
    for suffixes, what, advice in _SUFFIXES:
        if path.suffix.lower() in suffixes.split():
            return _unsupported(path, f"{what}, going by its name", advice)
    if path.suffix == ".bin" and path.with_suffix(".param").exists():
        return _unsupported(path, "the weights of an ncnn model", _FROM_ORIGINAL)
    return None


def _about_frozen_graph(path: Path, data: bytes) -> SetupError:
    """A NodeDef starts with its name (field 1) and its operator (field 2)."""
    what = f"{path} is a frozen TensorFlow graph"
    if b"TFLite_Detection_PostProcess" in data:
        return SetupError(
            f"{what}, made for TFLite's converter: convert it, and import the .tflite file"
        )
    found = re.finditer(rb"(?s)\n(.)([\w./-]+)" + re.escape(_string(2, "Placeholder")), data)
    inputs = [match[2].decode() for match in found if len(match[2]) == match[1][0]]
    outputs = [name for name in _TF_OUTPUTS if _string(1, name) + b"\x12" in data]
    if not outputs:
        what += ", though not the Object Detection API's: for OUTPUTS, name its boxes and scores"
    tensors = (",".join(f"{name}:0" for name in names) for names in (inputs[:1], outputs))
    flags = "--inputs", next(tensors) or "INPUT", "--outputs", next(tensors) or "OUTPUTS"
    return _convert_first(what, "--graphdef", str(path), *flags)


def _string(field: int, text: str) -> bytes:
    """A short string, as a protocol buffer holds it."""
    return bytes([field << 3 | 2, len(text)]) + text.encode()


def _unsupported(path: Path, what: str, advice: str) -> SetupError:
    return SetupError(f"{path} is {what}. {advice} {_KINDS}.")


def _convert_first(what: str, *flags: str) -> SetupError:
    command = shlex.join(["python", "-m", "tf2onnx.convert", *flags])
    return SetupError(
        f"{what}. Convert it to ONNX, then import model.onnx:\n"
        f"  pip install tensorflow tf2onnx\n  {command} --opset 13 --output model.onnx"
    )
