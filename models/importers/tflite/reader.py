"""Reads TFLite detectors, which end in the post-processing operator, a choice, or their heads."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from flatbuffers import flexbuffers

from ssdserve.errors import SetupError
from ssdserve.models.importers.anchors import SWAP_AXES
from ssdserve.models.importers.settings import ImportSettings
from ssdserve.models.importers.source import Found, Reference, Source, SourceNetwork, not_a_detector
from ssdserve.models.importers.tflite.file import Operator, TfliteFile, TfliteTensor, read_tflite
from ssdserve.models.importers.tflite.litert import RUNTIME, start_in_floats, start_litert
from ssdserve.models.importers.tflite.mediapipe import find_family
from ssdserve.models.importers.tflite.metadata import BoxDecoding, Metadata
from ssdserve.models.importers.tflite.operators import TfliteTranslation
from ssdserve.models.importers.translation import layers
from ssdserve.models.importers.translation.ending import (
    Choice,
    find_choice,
    listed_rows,
    needed_for,
)
from ssdserve.models.importers.translation.handover import to_source
from ssdserve.models.importers.translation.nodes import explained
from ssdserve.models.importers.translation.priors import tidy
from ssdserve.models.importers.translation.tracer import Operand, constant
from ssdserve.models.importers.ultralytics import ExportFacts
from ssdserve.schema.model_spec import Calibration, Defaults, ResizeSpec

POST_PROCESS = "TFLite_Detection_PostProcess"
_COMPILED = {"edgetpu-custom-op": "the Edge TPU", "ethos-u": "an Ethos-U"}

# A SourceNetwork's fields, and what makes the check's answer of the file's outputs.
_Reading = tuple[dict[str, Any], Callable[[list[np.ndarray]], Any]]


def recognises(_path: Path, data: bytes) -> bool:
    return data[4:8] == b"TFL3"


def read(_path: Path, data: bytes, settings: ImportSettings) -> Source:
    settings.refuse("a TFLite file tells that itself", "graph", "size", "num_classes")
    with explained("the TFLite file is damaged or cut short"):
        network = _network(data, read_tflite(data), settings)
    return to_source(network, settings)


def _network(data: bytes, file: TfliteFile, settings: ImportSettings) -> SourceNetwork:
    shapes = [list(tensor.shape) for tensor in file.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][0] != 1 or 3 not in shapes[0][1::2]:
        raise not_a_detector(f"it takes {shapes}, not one image [1, height, width, 3]")
    for chip in (_COMPILED[each.kind] for each in file.operators if each.kind in _COMPILED):
        raise SetupError(f"the file is compiled for {chip}: import the one that it was made from")
    metadata = Metadata(file.metadata, data)
    facts = ExportFacts(exported := metadata.export_facts())
    if last := next((each for each in file.operators if each.kind == POST_PROCESS), None):
        fields, arrange = _with_post_process(file, last, metadata)
    elif choice := find_choice(file.operators, file.inputs[0]):
        fields, arrange = _ahead_of(choice, file), listed_rows
    else:
        fields, arrange = _with_raw_heads(file, metadata, settings)
    notes, fields["bgr"] = [*fields.pop("notes", ())], False
    usual = fields.pop("normalisation", None)
    if not settings.mean and (found := _normalisation(file.inputs[0], metadata, usual)):
        fields["mean"], fields["std"] = (tuple(map(tidy, np.broadcast_to(x, 3))) for x in found[:2])
        notes.append(f"Mean and std are from {found[2]}.")
    if not (settings.labels or "names" in exported) and (labels := metadata.labels()):
        fields["labels"] = labels
    if (least := metadata.min_score()) is not None:
        given = fields.get("defaults", Defaults())
        fields["defaults"] = msgspec.structs.replace(given, min_score=least)
    quantised = any(tensor.scale for operator in file.operators for tensor in operator.inputs)
    fields["kind"] = (
        fields.get("kind", "TFLite SSD" if last else "TFLite") + ", quantised" * quantised
    )
    defaults = fields.get("defaults", Defaults())
    in_floats = partial(start_in_floats, data, arrange) if quantised else None
    start = partial(start_litert, data, arrange)
    reference = Reference(RUNTIME, start, defaults, quantised, in_floats)
    return facts.added_to(SourceNetwork(reference=reference, notes=tuple(notes), **fields))


def _normalisation(
    image: TfliteTensor, metadata: Metadata, usual: Any
) -> tuple[Any, Any, str] | None:
    if image.dtype.kind in "iu" and image.dtype.itemsize == 1:  # it takes the pixels themselves
        mean = image.zero - np.iinfo(image.dtype).min
        return mean, 1 / (image.scale or 1), "the input's quantisation parameters"
    if stated := metadata.normalisation():
        return *stated, "the file's metadata"
    return (usual[0], usual[1], "MediaPipe") if usual else None


def _with_post_process(file: TfliteFile, last: Operator, metadata: Metadata) -> _Reading:
    translation = TfliteTranslation(file.inputs[0], file.operators[: file.operators.index(last)])
    encodings, scores, anchors = map(translation.plain, last.inputs)
    options = flexbuffers.GetRoot(last.options).AsMap

    def option(name: str, *default: float) -> float:
        try:
            value = options[name]
        except KeyError:
            return default[0]
        return value.AsFloat if value.IsFloat else value.AsInt

    regular, each = bool(option("use_regular_nms", 0)), int(option("max_classes_per_detection"))
    background = int(scores.shape[-1] > option("num_classes"))
    notes = ["Anchors, box scales and NMS options are the post-processing operator's."]
    if each > 1 and not regular:
        notes.append(f"The file reports {each} classes a box; the bundle reports the best one.")
    if calibration := metadata.calibration(scores.shape[-1] - background):
        curves = (None,) * background + calibration.curves
        calibration = msgspec.structs.replace(calibration, curves=curves)
        notes.append("Scores are calibrated as its metadata says.")
    boxes = layers.index(translation.tracer, encodings, [..., slice(4)])
    fields = {
        **_ending_at(translation, boxes, scores),
        "anchors": constant(anchors).reshape(-1, 4)[:, SWAP_AXES],
        "head": {
            "activation": "none",
            "coding": "centre_size",
            "order": "yx",
            "variances": tuple(tidy(1 / option(f"{axis}_scale")) for axis in "xywh"),
            "max_per_class": int(option("detections_per_class", 100)) if regular else 0,
            "calibration": calibration,
        },
        "defaults": Defaults(
            min_score=tidy(np.clip(option("nms_score_threshold"), 0, 1)),
            max_detections=int(option("max_detections")),
            iou_threshold=tidy(option("nms_iou_threshold")),
            nms="per_class" if regular else "agnostic",
        ),
        "background": bool(background),
        "notes": notes,
    }
    return fields, partial(_found, file, last, background, 1 if regular else each, calibration)


def _found(
    file: TfliteFile,
    last: Operator,
    background: int,
    each: int,
    calibration: Calibration | None,
    outputs: list[np.ndarray],
) -> Found:
    # Converters order the outputs as they please, and may put a (de)quantiser behind each.
    behind = {op.outputs[0]: op.inputs[0] for op in file.operators if "QUANTIZE" in op.kind}
    origins = [behind.get(tensor, tensor) for tensor in file.outputs]
    if not set(last.outputs) <= set(origins):
        raise SetupError(f"the file does not give all the outputs of {POST_PROCESS}")
    boxes, classes, scores, count = (outputs[origins.index(tensor)] for tensor in last.outputs)
    best = slice(0, round(count.item()) * each, each)
    columns, scores = classes[0, best].round().astype(int) + background, scores[0, best]
    if calibration:
        scores = np.array(list(map(partial(_calibrated, calibration), columns, scores)))
    return Found(boxes[0, best][:, SWAP_AXES], scores, columns)


def _calibrated(calibration: Calibration, column: int, score: float) -> float:
    curve = calibration.curves[column]
    if curve is None or (curve.min_score is not None and score <= curve.min_score):
        return calibration.default_score
    with np.errstate(all="ignore"):
        x = {"identity": score, "log": np.log(score), "logit": np.log(score / (1 - score))}
        return curve.scale / (1 + np.exp(-curve.slope * x[calibration.transform] - curve.offset))


def _ahead_of(choice: Choice, file: TfliteFile) -> dict[str, Any]:
    needed = needed_for(file.operators, choice.tensors)
    translation = TfliteTranslation(
        file.inputs[0], [each for each in file.operators if each in needed]
    )
    return {
        "model": translation.tracer.model_of(choice.outputs(translation.plain)),
        "defaults": choice.defaults(translation.plain, [each.shape for each in file.outputs]),
    }


def _with_raw_heads(file: TfliteFile, metadata: Metadata, settings: ImportSettings) -> _Reading:
    translation = TfliteTranslation(file.inputs[0], file.operators)
    t, outputs = translation.tracer, list(map(translation.plain, file.outputs))
    shapes = [output.shape for output in outputs]
    if decoding := metadata.decoding():
        fields, parts = _as_metadata_says(decoding, metadata, shapes)
    elif not settings.anchors and (found := find_family((t.width, t.height), shapes)):
        family, *parts = found
        note = "Anchors and NMS options are MediaPipe's for a model of these shapes."
        fields = family.fields() | {"normalisation": family.normalisation, "notes": [note]}
    else:
        return {"model": t.model_of(outputs)}, list
    heads = (t.op("Concat", *(outputs[at] for at in part), axis=1) for part in parts)

    def arrange(values: list[np.ndarray]) -> list[np.ndarray]:
        return [np.concatenate([values[at] for at in part], axis=1) for part in parts]

    return fields | _ending_at(translation, *heads), arrange


def _as_metadata_says(
    decoding: BoxDecoding, metadata: Metadata, shapes: list[tuple[int, ...]]
) -> tuple[dict[str, Any], list[list[int]]]:
    """A SourceNetwork's fields, and which outputs are the boxes and the scores."""
    names = metadata.output_names()
    if len(shapes) != 2 or sorted(names) != [b"location", b"score"]:
        raise not_a_detector("its metadata does not name two outputs, `location` and `score`")
    boxes, scores = names.index(b"location"), names.index(b"score")
    fields = {
        "anchors": decoding.anchors,
        "head": decoding.head | {"calibration": metadata.calibration(shapes[scores][-1])},
        "resize": ResizeSpec(centres="legacy"),
        "defaults": Defaults(iou_threshold=0.3, nms="agnostic"),
        "notes": ["Anchors and box scales are from its metadata, and NMS options are MediaPipe's."],
    }
    return fields, [[boxes], [scores]]


def _ending_at(translation: TfliteTranslation, boxes: Operand, scores: Operand) -> dict[str, Any]:
    model = translation.tracer.model({"boxes": boxes, "scores": scores})
    return {"model": model, "boxes": "boxes", "scores": "scores"}
