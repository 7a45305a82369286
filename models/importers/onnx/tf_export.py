"""Reads ONNX exported from the TensorFlow Object Detection API, with resize and NMS inside."""

from functools import partial
from typing import Any

import msgspec
import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, SCORES
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.anchors import SWAP_AXES
from ssdserve.models.importers.graph import Builder, Session, floats
from ssdserve.models.importers.heads.nms_options import read_nms
from ssdserve.models.importers.onnx.decoder_probe import probe_decoder
from ssdserve.models.importers.source import Found, Reference, RunSource, Source, not_a_detector
from ssdserve.schema.model_spec import Defaults, HeadSpec, InputSpec, ResizeSpec


def is_tf_export(model: onnx.ModelProto) -> bool:
    """It takes photos with their channels last, resizes them, and has NMS inside."""
    kinds = [node.op_type for node in graph.all_nodes(model.graph)]
    before_layers = kinds[: kinds.index("Conv")] if "Conv" in kinds else []
    takes_photos = graph.shape_of(model.graph.input[0])[3:] == (3,)
    return (
        takes_photos
        and "NonMaxSuppression" in kinds
        and bool({"Resize", "Upsample"} & set(before_layers))
    )


def read_tf_export(model: onnx.ModelProto, file: onnx.ModelProto) -> Source:
    """`model` has no quantisers, and `file` is what the bundle is checked against."""
    photo = _blank_photo(model.graph.input[0])
    heads = structure.joined_heads(model)
    if len(heads) != 2:
        raise not_a_detector(
            "its last convolutions do not join into one box head and one class head"
        )
    entry = _network_entry(model)
    spec, entry_shape = _probe_preprocessing(model, entry, photo)
    boxes, scores, activation = _tell_heads_apart(model, heads)
    values = Session(graph.cut(model, model.graph.input, [boxes, scores]))(photo)
    count = values[0].size // 4
    if values[0].shape[-1] != 4 or values[1].size % count:
        raise not_a_detector("its box head and its class head do not have a row for each anchor")
    anchors, head = _probe_boxes(model, boxes, values[0].shape, photo, spec)

    nms = read_nms(model)
    background = values[1].size // count > nms.count
    defaults = Defaults(
        min_score=nms.min_score,
        iou_threshold=nms.iou_threshold,
        max_detections=len(_box_output(Session(model)(photo))[0]),
    )
    head = msgspec.structs.replace(
        head,
        activation=activation,
        clip_before_nms=nms.clips_first,
        keep_equal_score=False,
        max_per_class=nms.max_per_class,
    )

    network = graph.cut(model, [floats(entry, entry_shape)], [boxes, scores])
    builder = Builder(network)
    tables = {
        structure.add_table(builder, name, value.shape, count): output
        for name, value, output in zip((boxes, scores), values, (BOXES, SCORES), strict=True)
    }
    start = partial(_start, file, _blank_photo(file.graph.input[0]), background)
    return Source(
        kind="ONNX export of the TensorFlow Object Detection API",
        network=graph.with_ends(network, entry, entry_shape, tables),
        anchors=anchors,
        input=spec,
        head=head,
        defaults=defaults,
        background=background,
        reference=Reference("ONNX Runtime", start, defaults),
        notes=("Resizing, mean and std, anchors and NMS options are recovered from the graph.",),
    )


def _blank_photo(image: onnx.ValueInfoProto) -> np.ndarray:
    shape = graph.shape_of(image)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
    return np.zeros((1, shape[1] or 371, shape[2] or 523, 3), dtype)


def _network_entry(model: onnx.ModelProto) -> str:
    """The resized, normalised image: what the first convolution reads, before any padding."""
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    return structure.origins(graph.producers(model.graph), first.input[0], {"Pad", "Transpose"})[0]


def _probe_preprocessing(
    model: onnx.ModelProto, entry: str, photo: np.ndarray
) -> tuple[InputSpec, graph.Shape]:
    """Black and white give the normalisation; stripes then show how it resizes."""
    session = Session(graph.cut(model, model.graph.input, [entry]))
    random = np.random.default_rng(0)
    across, down = (
        random.integers(0, 256, photo.shape[2:3]),
        random.integers(0, 256, photo.shape[1:2]),
    )
    stripes = photo.copy()
    stripes[0, :, :, 0], stripes[0, :, :, 1] = across, down[:, None]
    outputs = np.concatenate([session(each)[0] for each in (photo, photo + 255, stripes)])
    shape = (1, *outputs.shape[1:])
    black, white, striped = outputs if shape[3] == 3 else outputs.transpose(0, 2, 3, 1)
    std = 255 / (white[0, 0].astype(np.float64) - black[0, 0])
    mean = -black[0, 0] * std
    levels = striped * std + mean
    height, width, _ = levels.shape
    for centres in ("half_pixel", "legacy"):
        rows, columns = _resized(down, height, centres)[:, None], _resized(across, width, centres)
        if np.abs(levels[..., 0] - columns).max() < 1 and np.abs(levels[..., 1] - rows).max() < 1:
            tidy: Any = (tuple(np.round(each, 3).tolist()) for each in (mean, std))
            return InputSpec(
                width, height, next(tidy), next(tidy), ResizeSpec(centres=centres)
            ), shape
    raise SetupError(
        "unsupported preprocessing: the model does not stretch RGB photos to one size by bilinear "
        "interpolation (fixed_shape_resizer)"
    )


def _resized(signal: np.ndarray, length: int, centres: str) -> np.ndarray:
    shift = 0.5 if centres == "half_pixel" else 0
    places = (np.arange(length) + shift) * len(signal) / length - shift
    return np.interp(places, np.arange(len(signal)), signal)


def _tell_heads_apart(model: onnx.ModelProto, heads: list[str]) -> tuple[str, str, Any]:
    """The box head, the scores as they enter their activation, and that activation."""
    for boxes, scores in (heads, heads[::-1]):
        after_boxes = {node.output[0] for node in structure.downstream(model, boxes)}
        for node in structure.downstream(model, scores):
            if node.op_type in structure.ACTIVATIONS and node.output[0] not in after_boxes:
                return boxes, node.input[0], structure.ACTIVATIONS[node.op_type]
    raise not_a_detector("neither of its heads passes through a sigmoid or a softmax")


def _probe_boxes(
    model: onnx.ModelProto, boxes: str, shape: graph.Shape, photo: np.ndarray, spec: InputSpec
) -> tuple[np.ndarray, HeadSpec]:
    """The decoder ends where the results of its exponentials are first joined."""
    count = int(np.prod(shape)) // 4
    exponentials = [node for node in structure.downstream(model, boxes) if node.op_type == "Exp"]
    after = structure.downstream(model, exponentials[0].output[0]) if exponentials else ()
    if stack := next((node for node in after if node.op_type == "Concat"), None):
        run = Session(graph.cut(model, [*model.graph.input, floats(boxes, shape)], stack.output))

        def decoder(offsets: np.ndarray) -> np.ndarray:
            return structure.to_table(run(photo, offsets.reshape(shape))[0], count)

        if found := probe_decoder(decoder, count, spec.width, spec.height):
            return found
    raise not_a_detector("its boxes are not decoded as centre and size offsets from fixed anchors")


def _box_output(outputs: list[np.ndarray]) -> np.ndarray:
    """The boxes after NMS. Some exports also give every anchor's, which are more."""
    tables = [value for value in outputs if value.ndim == 3 and value.shape[2] == 4]
    if not tables:
        raise not_a_detector("none of its outputs is boxes [1, detections, 4]")
    # With three classes, a table of every class's score has the same shape; it has no order.
    return min(tables, key=lambda each: (each.size, (each[..., :2] > each[..., 2:]).sum()))


def _start(model: onnx.ModelProto, blank: np.ndarray, background: bool) -> RunSource:
    session = Session(model)

    def run(photo: np.ndarray, _image: np.ndarray) -> Found:
        outputs = session(photo[None].astype(blank.dtype))
        boxes = _box_output(outputs)[0]
        # Scores are below 1. Class ids start at 1, even in unused rows; anchor numbers, if given,
        # run higher, and are 0 in those rows.
        lists = [value[0] for value in outputs if value.shape == (1, len(boxes))]
        if len(lists) < 2:
            raise SetupError("the file gives no scores and classes to check with; use --no-check")
        scores, *others = sorted(lists, key=np.sum)
        ids = min(others, key=lambda each: each.min() < 1)
        real = scores > 0
        columns = ids[real].astype(int) - (not background)
        return Found(boxes[real][:, SWAP_AXES], scores[real], columns)

    return run
