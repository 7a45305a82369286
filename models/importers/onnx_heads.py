"""Reads ONNX SSDs that end at scores and boxes, decoded or raw: UltraFace, pytorch-ssd."""

from typing import Any

import msgspec
import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.model_spec import Defaults, HeadSpec, InputSpec
from ssdserve.models.bundle import BOXES, SCORES
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.anchors import read_anchors
from ssdserve.models.importers.decoder_probe import probe_decoder
from ssdserve.models.importers.graph import Builder, Session, floats
from ssdserve.models.importers.settings import (
    ASK_LABELS,
    ASK_NORMALISATION,
    ImportSettings,
    ask_for,
)
from ssdserve.models.importers.source import (
    Heads,
    Reference,
    RunSource,
    Source,
    check_input_size,
    not_an_ssd,
)

_ASK_ANCHORS = "--anchors FILE: a table of its {} anchors, or a prior-box specification"
_ASK_VARIANCES = "--variances: the scale of its box offsets; most SSDs have --variances 0.1,0.2"
_ASK_ORDER = "--box-order xy or yx: which comes first in a box (PyTorch, Caffe: xy; TensorFlow: yx)"
_ASK_ACTIVATION = "--activation softmax, sigmoid or none: what turns its scores into probabilities"
_ASK_BOXES = "--boxes corners (decoded, in 0 to 1) or --boxes offsets (from anchors)"


def read_onnx_heads(original: onnx.ModelProto, settings: ImportSettings) -> Source:
    parts = _Parts(original, settings)
    activation = parts.take_off_activation()
    decoder = None if settings.boxes else parts.take_off_decoder()
    raw = settings.boxes == "offsets" or (not (settings.boxes or decoder) and parts.has_raw_boxes)
    if decoder or settings.boxes == "corners":
        settings.refuse("its boxes come decoded", "anchors", "variances")
    if decoder:
        settings.refuse("its decoder tells the order", "box_order")
    if activation and settings.activation not in (None, "none", activation):
        settings.refuse(f"its scores already pass through a {activation}", "activation")
    questions = {
        ASK_LABELS: not settings.labels,
        ASK_NORMALISATION: not settings.mean,
        _ASK_ACTIVATION: not (activation or settings.activation),
        _ASK_BOXES: not (decoder or raw or settings.boxes),
        _ASK_ANCHORS.format(parts.count): raw and not settings.anchors,
        _ASK_VARIANCES: raw and not settings.variances,
        _ASK_ORDER: not (decoder or settings.box_order),
    }
    if any(questions.values()):
        raise ask_for(*(question for question, open in questions.items() if open))
    assert settings.mean and settings.std

    order = settings.box_order or "xy"
    if decoder:
        anchors, head = decoder
        note = "Anchors and variances are recovered from its box decoder."
    elif settings.anchors and settings.variances:
        anchors, form = read_anchors(settings.anchors, parts.width, parts.height)
        head = HeadSpec("none", order=order, variances=settings.variances)
        note = (
            f"Anchors are from {settings.anchors.name}, read as {form}. "
            "The check cannot tell if they are this model's: look at its boxes."
        )
        if len(anchors) != parts.count:
            raise SetupError(
                f"{settings.anchors} gives {len(anchors)} anchors, but the model has {parts.count}"
            )
    else:
        parts.check_corners()
        anchors, head = np.zeros((parts.count, 4)), HeadSpec("none", "corners", order)
        note = "Its own box decoder stays in the network."
    as_in_file = msgspec.structs.replace(
        head,
        activation="none" if activation else settings.activation,
        coding=head.coding if raw else "corners",
    )
    return Source(
        kind=f"ONNX SSD with {'raw heads' if raw else 'decoded boxes'}",
        network=parts.network(),
        anchors=anchors,
        input=InputSpec(parts.width, parts.height, settings.mean, settings.std),
        head=msgspec.structs.replace(head, activation=activation or settings.activation),
        defaults=Defaults(),
        background=None,
        reference=Reference("ONNX Runtime", lambda: parts.start(as_in_file), Defaults()),
        notes=(
            note,
            "The file tells neither its channel order (--bgr), how photos are fitted to it "
            "(--fit), nor its NMS (--min-score, --iou-threshold, --nms): check those above.",
        ),
    )


class _Parts:
    """A working copy of the model, from which the ends are taken off."""

    def __init__(self, original: onnx.ModelProto, settings: ImportSettings) -> None:
        self._original = original
        image = original.graph.input[0]
        self._channels_last, self.width, self.height = _input_layout(image, settings.size)
        noise = np.random.default_rng(0).uniform(-1, 1, (3, self.height, self.width))
        self._sample = self._as_input(noise)
        fixed = [floats(image.name, self._sample.shape)]
        outputs = [value.name for value in original.graph.output]
        self._model = graph.fold(graph.cut(original, fixed, outputs))
        self._values = graph.trace(self._model, self._sample)
        self._boxes, self._scores, self.count = self._tell_outputs_apart(outputs)
        self._outputs = self._boxes, self._scores

    @property
    def has_raw_boxes(self) -> bool:
        return {node.op_type for node in self._makers_of(self._boxes)} == {"Conv"}

    def take_off_activation(self) -> Any:
        nodes = self._makers_of(self._scores)
        kinds = {node.op_type for node in nodes}
        if len(kinds) > 1 or not (activation := structure.ACTIVATIONS.get(*kinds)):
            return None
        expected = self._table(self._scores)
        for node in nodes:
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        run = Session(graph.cut(self._model, self._model.graph.input, [self._scores]))
        logits = structure.to_table(run(self._sample)[0], self.count).astype(np.float64)
        rest = np.logaddexp(logits, 0)
        if activation == "softmax":
            rest = np.logaddexp.reduce(logits, axis=1, keepdims=True)
        if not np.allclose(np.exp(logits - rest), expected, atol=1e-4):
            raise not_an_ssd("its softmax is not over the score columns that it gives")
        return activation

    def take_off_decoder(self) -> tuple[np.ndarray, HeadSpec] | None:
        feeding = {node.output[0] for node in structure.upstream(self._makers, self._boxes)}
        heads = [name for name in structure.joined_heads(self._model) if name in feeding]
        if self.has_raw_boxes or [self._values[name].size for name in heads] != [4 * self.count]:
            return None
        shape = self._values[heads[0]].shape
        inputs = [*self._model.graph.input, floats(heads[0], shape)]
        run = Session(graph.cut(self._model, inputs, [self._boxes]))

        def decoder(offsets: np.ndarray) -> np.ndarray:
            (boxes,) = run(self._sample, structure.from_table(offsets, shape))
            return structure.to_table(boxes, self.count)

        if found := probe_decoder(decoder, self.count, self.width, self.height):
            self._boxes = heads[0]
        return found

    def check_corners(self) -> None:
        boxes = self._table(self._boxes)
        if (boxes[:, 2:] >= boxes[:, :2]).mean() < 0.9 or np.median(np.abs(boxes)) > 2:
            raise SetupError("--boxes corners does not fit: its boxes are not corners in 0 to 1")

    def network(self) -> onnx.ModelProto:
        builder, image = Builder(self._model), self._model.graph.input[0].name
        boxes, scores = (
            structure.add_table(builder, name, self._values[name].shape, self.count)
            for name in (self._boxes, self._scores)
        )
        names = {boxes: BOXES, scores: SCORES}
        return graph.with_ends(self._model, image, self._sample.shape, names)

    def start(self, head: HeadSpec) -> RunSource:
        session = Session(graph.cut(self._original, self._original.graph.input, self._outputs))

        def run(_photo: np.ndarray, image: np.ndarray) -> Heads:
            boxes, scores = (
                structure.to_table(value, self.count) for value in session(self._as_input(image))
            )
            if head.coding == "corners" and np.median(np.abs(boxes)) > 2:
                sides = self.width, self.height
                boxes = boxes / np.tile(sides if head.order == "xy" else sides[::-1], 2)
            return Heads(boxes, scores, head)

        return run

    @property
    def _makers(self) -> dict[str, onnx.NodeProto]:
        return graph.producers(self._model.graph)

    def _makers_of(self, tensor: str) -> list[onnx.NodeProto]:
        makers = self._makers
        return [makers[name] for name in structure.origins(makers, tensor) if name in makers]

    def _table(self, tensor: str) -> np.ndarray:
        return structure.to_table(self._values[tensor], self.count)

    def _as_input(self, planar: np.ndarray) -> np.ndarray:
        image = planar.transpose(1, 2, 0) if self._channels_last else planar
        return np.ascontiguousarray(image[None], np.float32)

    def _tell_outputs_apart(self, names: list[str]) -> tuple[str, str, int]:
        shapes = {name: np.shape(self._values.get(name, ())) for name in names}
        readings = []
        for boxes, scores in (names, names[::-1]) if len(names) == 2 else ():
            sides, other = ([n for n in shapes[name] if n > 1] for name in (boxes, scores))
            count = max(sides, default=0)
            if sorted(sides) == [4, count] and count in other and len(other) <= 2:
                readings.append((boxes, scores, count))
        if not readings:
            given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            raise not_an_ssd(
                f"it gives {given}, not boxes [1, anchors, 4] and scores [1, anchors, classes]"
            )
        if len(readings) == 2:  # with four score columns, the shapes are alike
            readings = [each for each in readings if self._looks_like_scores(each[1])]
        if len(readings) != 1:
            raise SetupError("both outputs have 4 columns; name them `boxes` and `scores`")
        return readings[0]

    def _looks_like_scores(self, tensor: str) -> bool:
        activated = any(node.op_type in structure.ACTIVATIONS for node in self._makers_of(tensor))
        return activated or any(word in tensor.lower() for word in ("score", "conf", "cl", "logit"))


def _input_layout(
    image: onnx.ValueInfoProto, size: tuple[int, int] | None
) -> tuple[bool, int, int]:
    """Whether channels come last, the width and the height."""
    shape = graph.shape_of(image)
    if len(shape) != 4 or 3 not in (shape[1], shape[3]):
        raise not_an_ssd(f"it takes {list(shape)}, not colour images")
    if image.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
        raise SetupError("the model's input is not float32; export it in float32")
    if shape[0] > 1:
        raise SetupError(f"the model takes batches of {shape[0]}; export it with a batch of 1")
    channels_last = shape[1] != 3
    height, width = shape[1:3] if channels_last else shape[2:]
    if not (width and height):
        if not size:
            raise ask_for("--size WIDTHxHEIGHT: the input size that it was trained at")
        width, height = size
    if size not in (None, (width, height)):
        raise SetupError(f"--size does not fit: the model takes only {width}x{height}")
    check_input_size(width, height)
    return channels_last, width, height
