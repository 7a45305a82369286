"""Reads TFLite SSDs: those that end in the detection post-processing operator, and BlazeFace."""

import struct
from functools import partial
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.model_spec import Defaults, HeadSpec, InputSpec, ResizeSpec
from ssdserve.models.bundle import BOXES, SCORES
from ssdserve.models.importers import graph
from ssdserve.models.importers.anchors import SWAP_AXES
from ssdserve.models.importers.label_file import label_rows, parse_labels
from ssdserve.models.importers.settings import (
    ASK_LABELS,
    ASK_NORMALISATION,
    ImportSettings,
    ask_for,
)
from ssdserve.models.importers.source import (
    Found,
    Heads,
    Reference,
    RunSource,
    Source,
    check_input_size,
    not_an_ssd,
)
from ssdserve.models.importers.structure import ACTIVATIONS
from ssdserve.models.importers.tflite_file import (
    Operator,
    Tensor,
    TfliteFile,
    custom_options,
    packed_labels,
    read_tflite,
)
from ssdserve.models.importers.tflite_graph import Translation

POST_PROCESS = "TFLite_Detection_PostProcess"
_BLAZEFACE_OUTPUTS = [(1, 896, 16), (1, 896, 1)]
_LITERT = "LiteRT (ai-edge-litert)"
# The flatbuffers library checks no offset and reads lazily, so damage surfaces as any of these.
_DAMAGE = struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError


def read_tflite_model(data: bytes, settings: ImportSettings) -> Source:
    try:
        return _read(data, read_tflite(data), settings)
    except _DAMAGE as error:
        raise SetupError(f"the TFLite file is damaged or cut short ({error!r})") from error


def _read(data: bytes, file: TfliteFile, settings: ImportSettings) -> Source:
    shapes = [tensor.shape for tensor in file.inputs]
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][::3] != (1, 3):
        raise not_an_ssd(f"it takes {_listed(shapes)}, not one image [1, height, width, 3]")
    check_input_size(shapes[0][2], shapes[0][1])
    for operator in file.operators:
        if operator.kind == POST_PROCESS:
            return _with_post_process(data, file, operator, settings)
    outputs = [tensor.shape for tensor in file.outputs]
    if shapes[0][1:3] == (128, 128) and outputs == _BLAZEFACE_OUTPUTS:
        return _blazeface(data, file, settings)
    raise not_an_ssd(
        f"it gives {_listed(outputs)} and has no {POST_PROCESS} operator. "
        "If it is an SSD, export it with that operator (--add_postprocessing_op)."
    )


def _with_post_process(
    data: bytes, file: TfliteFile, last: Operator, settings: ImportSettings
) -> Source:
    translation = Translation(file.inputs[0], file.operators[: file.operators.index(last)])
    encodings, scores, anchors = last.inputs
    options = custom_options(last)
    regular = bool(options.get("use_regular_nms"))
    head = HeadSpec(
        activation=_end_at_heads(translation, encodings, scores),
        order="yx",
        variances=tuple(_tidy(1 / options[f"{axis}_scale"]) for axis in "xywh"),  # type: ignore[arg-type]
        max_per_class=options.get("detections_per_class", 100) if regular else 0,
    )
    built_in = Defaults(
        min_score=_tidy(np.clip(options["nms_score_threshold"], 0, 1)),
        max_detections=options["max_detections"],
        iou_threshold=_tidy(options["nms_iou_threshold"]),
        nms="per_class" if regular else "agnostic",
    )
    background = scores.shape[-1] > options["num_classes"]
    labels = None if settings.labels else packed_labels(data)
    also_missing = [] if settings.labels or labels else [ASK_LABELS]
    spec, note = _input_spec(file, settings, ResizeSpec(), *also_missing)
    notes = [note, "Anchors, box scales and NMS options are the post-processing operator's."]
    each = options["max_classes_per_detection"]
    if each > 1 and not regular:
        notes.append(f"The file reports {each} classes a box; the bundle reports the best one.")
    quantised = any(t.scale for operator in file.operators for t in operator.inputs)
    start = partial(_start_with_post_process, data, file, int(background), 1 if regular else each)
    return Source(
        kind="TFLite SSD" + (", quantised" if quantised else ""),
        network=translation.model,
        anchors=translation.constant(anchors)[:, SWAP_AXES],
        input=spec,
        head=head,
        defaults=built_in,
        background=background,
        reference=Reference(_LITERT, start, built_in, quantised),
        labels=parse_labels(labels, "the labels inside the model") if labels else None,
        notes=tuple(notes),
    )


def _blazeface(data: bytes, file: TfliteFile, settings: ImportSettings) -> Source:
    translation = Translation(file.inputs[0], file.operators)
    _end_at_heads(translation, *file.outputs)
    head = HeadSpec(activation="sigmoid", coding="linear", variances=(1 / 128,) * 4)
    defaults = Defaults(min_score=0.5, iou_threshold=0.3, nms="weighted")
    anchors = [
        ((x + 0.5) / grid, (y + 0.5) / grid, 1, 1)
        for grid, shapes in ((16, 2), (8, 6))
        for y, x, _ in np.ndindex(grid, grid, shapes)
    ]
    # MediaPipe warps with no half-pixel shift, and at 128 pixels a side the shift moves every box.
    spec, note = _input_spec(file, settings, ResizeSpec(centres="legacy", fit="letterbox"))

    def start() -> RunSource:
        invoke = _interpreter(data, file.inputs[0])

        def run(_photo: np.ndarray, image: np.ndarray) -> Heads:
            boxes, scores = invoke(image, None)
            return Heads(boxes[0, :, :4], scores[0], head)

        return run

    return Source(
        kind="MediaPipe BlazeFace, short range",
        network=translation.model,
        anchors=np.array(anchors),
        input=spec,
        head=head,
        defaults=defaults,
        background=False,
        reference=Reference(_LITERT, start, defaults),
        labels=label_rows(["face"]),
        notes=(note, "Anchors and NMS options are MediaPipe's. Keypoints are left out."),
    )


def _end_at_heads(translation: Translation, boxes: Tensor, scores: Tensor) -> Any:
    """Names the model's outputs, and returns the activation that it took off the scores."""
    add, model = translation.add, translation.model
    first_four = (np.array([value], np.int64) for value in (0, 4, 2))
    add("Slice", translation.plain(boxes), *first_four, output=BOXES)
    makers, name = graph.producers(model.graph), str(translation.plain(scores))
    while makers[name].op_type == "Identity":
        name = makers[name].input[0]
    activation = ACTIVATIONS.get(makers[name].op_type, "none")
    add("Identity", name if activation == "none" else makers[name].input[0], output=SCORES)
    model.graph.output.extend([graph.floats(BOXES), graph.floats(SCORES)])
    return activation


def _input_spec(
    file: TfliteFile, settings: ImportSettings, resize: ResizeSpec, *also_missing: str
) -> tuple[InputSpec, str]:
    image = file.inputs[0]
    mean: Any
    std: Any
    if settings.mean and settings.std:
        mean, std, origin = settings.mean, settings.std, "--mean and --std"
    elif image.scale and image.dtype.itemsize == 1:
        mean, std = image.zero - np.iinfo(image.dtype).min, 1 / image.scale
        origin = "the input's quantisation parameters"
    elif file.normalisation:
        (mean, std), origin = file.normalisation, "the file's metadata"
    else:
        raise ask_for(*also_missing, ASK_NORMALISATION)
    mean, std = (tuple(map(_tidy, np.broadcast_to(each, 3))) for each in (mean, std))
    spec = InputSpec(image.shape[2], image.shape[1], mean, std, resize)
    return spec, f"Mean and std are from {origin}."


def _start_with_post_process(data: bytes, file: TfliteFile, offset: int, each: int) -> RunSource:
    invoke = _interpreter(data, file.inputs[0])
    last = next(operator for operator in file.operators if operator.kind == POST_PROCESS)
    # Converters order the outputs as they please, and may put a (de)quantiser behind each.
    behind = {op.outputs[0]: op.inputs[0] for op in file.operators if "QUANTIZE" in op.kind}
    origins = [behind.get(tensor, tensor) for tensor in file.outputs]
    if not set(last.outputs) <= set(origins):
        raise SetupError(f"the file does not give all the outputs of {POST_PROCESS}")

    def run(_photo: np.ndarray, image: np.ndarray) -> Found:
        boxes, classes, scores, count = invoke(image, list(map(origins.index, last.outputs)))
        best = slice(0, round(count.item()) * each, each)
        columns = classes[0, best].round().astype(int) + offset
        return Found(boxes[0, best][:, SWAP_AXES], scores[0, best], columns)

    return run


def _interpreter(data: bytes, image: Tensor) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(model_content=data)
        interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"LiteRT cannot run the file (--no-check skips it): {error}") from error
    entry, outputs = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()

    def read(index: int) -> np.ndarray:
        value = interpreter.get_tensor(outputs[index]["index"])
        scale, zero = outputs[index]["quantization"]
        return (value.astype(np.float32) - zero) * scale if scale else value

    def invoke(planar: np.ndarray, order: list[int] | None) -> list[np.ndarray]:
        value = planar.transpose(1, 2, 0)[None]
        if image.scale:
            levels = np.iinfo(image.dtype)
            value = np.clip(np.rint(value / image.scale + image.zero), levels.min, levels.max)
        interpreter.set_tensor(entry, value.astype(image.dtype))
        interpreter.invoke()
        return list(map(read, order or range(len(outputs))))

    return invoke


def _tidy(value: float) -> float:
    """A float32 as the decimal it was written as: 0.6, not 0.6000000238."""
    return float(f"{value:.6g}")


def _listed(shapes: list[tuple[int, ...]]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
