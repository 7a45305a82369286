"""Reads MXNet SSDs: those with MultiBoxDetection, GluonCV's exports, and raw heads."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.anchors import centre_form
from ssdserve.models.importers.mxnet.files import MAGIC, Symbol, read_params, read_symbol
from ssdserve.models.importers.mxnet.operators import OPERATORS
from ssdserve.models.importers.settings import ASK_LABELS, ImportSettings, ask_for
from ssdserve.models.importers.source import (
    Reference,
    RunSource,
    Source,
    SourceNetwork,
    not_a_detector,
)
from ssdserve.models.importers.translation import layers
from ssdserve.models.importers.translation.handover import to_source
from ssdserve.models.importers.translation.nodes import (
    Port,
    SourceNode,
    Translation,
    explained,
    read_companion,
    upstream,
)
from ssdserve.models.importers.translation.priors import tidy
from ssdserve.models.importers.translation.tracer import GraphTracer, Operand, constant
from ssdserve.schema.model_spec import Defaults

_ASK_SIZE = "--size WIDTHxHEIGHT: the input size that it was trained at, such as 300x300 or 512x512"
_EXAMPLE_SSD = {"mean": (123.0, 117.0, 104.0), "std": (1.0, 1.0, 1.0)}
_IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
_PIXELS = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
_VARIANCES = 0.1, 0.1, 0.2, 0.2


def recognises(_path: Path, data: bytes) -> bool:
    return data.startswith(MAGIC) or bool(re.match(rb'\W*nodes"\s*:\s*\[\s*\{\s*"op"', data[:200]))


def read(path: Path, data: bytes, settings: ImportSettings) -> Source:
    if not data.startswith(MAGIC):
        raise SetupError(f"{path} is an MXNet symbol, without weights. Import its .params file.")
    with explained(f"{path} is damaged or cut short"):
        weights = read_params(data)
    graph = settings.graph or _symbol_beside(path)
    with explained(f"cannot use the symbol {graph}"):
        reading = _SymbolWalk(
            read_symbol(read_companion(graph)), weights, f"{graph} and {path.name}"
        )
        fields = reading.fields(settings, path.with_name("hyperparams.json"))
    notes = (f"The symbol is {graph.name}.", *fields.pop("notes", ()))
    runtime = "MXNet, which does not run beside NumPy 2"
    reference = Reference(runtime, _start, fields.get("defaults", Defaults()))
    return to_source(SourceNetwork(reference=reference, notes=notes, **fields), settings)


def _start() -> RunSource:
    raise ModuleNotFoundError("mxnet")


def _symbol_beside(path: Path) -> Path:
    """A checkpoint is PREFIX-EPOCH.params, with PREFIX-symbol.json."""
    own = path.with_name(re.sub(r"-\d+$", "", path.stem) + "-symbol.json")
    found = [own] if own.is_file() else list(path.parent.glob("*symbol.json"))
    if len(found) != 1:
        raise SetupError(
            f"{path} holds an MXNet model's weights. Put {own.name} beside it, or name its symbol "
            "with --graph. For a Gluon model, gluoncv.utils.export_block writes the two files."
        )
    return found[0]


class _SymbolWalk:
    def __init__(self, symbol: Symbol, weights: dict[str, np.ndarray], files: str) -> None:
        self._symbol, self._weights, self._files = symbol, weights, files
        self._nodes = [symbol.nodes[key] for key in upstream(symbol.nodes, symbol.outputs)]

    def fields(self, settings: ImportSettings, hyperparameters: Path) -> dict[str, Any]:
        """A SourceNetwork's."""
        multibox, nms = self._all("MultiBoxDetection"), self._all("box_nms")
        if multibox:
            ports = list(multibox[-1].inputs)
        elif nms or self._all("box_decode"):
            ports, decoding = self._gluon_decoder()
        else:
            ports = self._symbol.outputs
        stem = self._stem(ports)
        width, height = settings.size or _trained_size(hyperparameters, settings)
        channels_last = any(node.kind == "transpose" for node in stem)
        t = GraphTracer([1, height, width, 3] if channels_last else [1, 3, height, width])

        def variable(_t: GraphTracer, node: SourceNode) -> Operand:
            return self._weights.get(node.name, t.image)

        translation = Translation("MXNet", t, self._symbol.nodes, OPERATORS | {"null": variable})
        values = translation.values(ports)
        if multibox:
            return _with_multibox(t, multibox[-1], *values)
        if ports is self._symbol.outputs:
            return _with_raw_heads(t, values, bool(self._all("MultiBoxPrior")))
        inside = any(node.kind in ("broadcast_sub", "broadcast_minus") for node in stem)
        return _with_gluon(t, decoding, nms, *values) | (_PIXELS if inside else _IMAGENET)

    def _all(self, *kinds: str) -> list[SourceNode]:
        return [node for node in self._nodes if node.kind in kinds]

    def _takers(self, source: SourceNode, port: int, kind: str) -> list[SourceNode]:
        return [
            node
            for node in self._all(kind)
            if any(self._symbol.nodes[key] is source and at == port for key, at in node.inputs)
        ]

    def _stem(self, ports: list[Port]) -> list[SourceNode]:
        """The nodes before the first convolution. Only the image may be without weights."""
        nodes = self._symbol.nodes
        needed = [nodes[key] for key in upstream(nodes, ports)]
        first = [node for node in needed if node.kind.startswith("Convolution")][:1]
        if not first:
            raise not_a_detector("it has no convolution")
        stem = [nodes[key] for key in upstream(nodes, first[0].inputs[:1])]
        free = [node for node in needed if node.kind == "null" and node.name not in self._weights]
        if len(free) != 1 or free[0] not in stem:
            names = ", ".join(node.name for node in free[:4]) or "nothing, not even its image"
            raise SetupError(f"{self._files} do not belong together: the weights lack {names}")
        return stem

    def _gluon_decoder(self) -> tuple[list[Port], dict[str, Any]]:
        """The ports of scores, offsets and anchors, and the HeadSpec fields of the decoder."""
        scores = [(key, 0) for key, node in self._symbol.nodes.items() if node.kind == "softmax"]
        decoders = self._all("box_decode")
        if len(scores) == len(decoders) == 1 and decoders[0].text("format") != "corner":
            (node,) = decoders
            variances = tuple(node.number(f"std{at}", 1) for at in range(4))
            cap = node.number("clip", -1)
            head = {"variances": variances, "max_log_size": cap if cap > 0 else None}
            return [*scores, *node.inputs], head
        # Without box_decode, each offset is split off, scaled, and multiplied by an anchor's side.
        for split in self._all("SliceChannel", "split") if len(scores) == 1 else ():
            scaled = [node for at in range(4) for node in self._takers(split, at, "_mul_scalar")]
            if len(scaled) == 4 and (products := self._takers(scaled[0], 0, "broadcast_mul")):
                anchors = self._symbol.nodes[products[0].inputs[1][0]].inputs[0]
                caps = [node.number("scalar") for node in self._all("_minimum_scalar")]
                variances = tuple(node.number("scalar") for node in scaled)
                head = {"variances": variances, "max_log_size": caps[0] if caps else None}
                return [*scores, split.inputs[0], anchors], head
        raise not_a_detector("its boxes are not decoded as GluonCV's SSD's; YOLO and R-CNN differ")


def _trained_size(hyperparameters: Path, settings: ImportSettings) -> tuple[int, int]:
    """SageMaker saves it beside the model."""
    if hyperparameters.is_file():
        with explained(f"cannot read {hyperparameters}"):
            if side := json.loads(read_companion(hyperparameters)).get("image_shape"):
                return int(side), int(side)
    raise ask_for(*[ASK_LABELS] * (not settings.labels), _ASK_SIZE)


def _with_raw_heads(t: GraphTracer, values: list[Operand], has_priors: bool) -> dict[str, Any]:
    """A symbol may be cut at MultiBoxDetection's inputs, for a runtime that lacks it."""
    outputs = {f"output {at}": value for at, value in enumerate(values)}
    fields = {"kind": "MXNet SSD", "model": t.model(outputs)}
    tables = [value for value in values if isinstance(value, np.ndarray)]
    if has_priors and len(tables) == 1:
        head = {"coding": "centre_size", "order": "xy", "variances": _VARIANCES}
        note = "Anchors are its own. Unless given, the variances are MultiBoxDetection's defaults."
        fields |= {"anchors": centre_form(tables[0].reshape(-1, 4)), "head": head, "notes": [note]}
    return fields


def _with_multibox(
    t: GraphTracer, node: SourceNode, scores: Operand, offsets: Operand, anchors: Operand
) -> dict[str, Any]:
    iou = node.number("nms_threshold", 0.5)
    head = {
        "variances": tuple(map(tidy, node.numbers("variances", *_VARIANCES))),
        "clip_before_nms": node.flag("clip", True),
        "suppress_equal_iou": 0 < iou <= 1,
    }
    defaults = Defaults(
        min_score=tidy(node.number("threshold", 0.01)),
        iou_threshold=tidy(iou) if 0 < iou <= 1 else 1.0,
        nms="best_class",
        force_suppress=node.flag("force_suppress"),
        nms_topk=max(node.integer("nms_topk", -1), 0),
    )
    corners = constant(anchors).reshape(-1, 4).astype(np.float64)
    scores = t.op("Transpose", scores, perm=[0, 2, 1])
    note = "Anchors and NMS options are its own. Unless given, the mean is example/ssd's."
    fields = _heads(t, offsets, scores, centre_form(corners), head)
    return fields | _EXAMPLE_SSD | {"kind": "MXNet SSD", "defaults": defaults, "notes": [note]}


def _with_gluon(
    t: GraphTracer,
    head: dict[str, Any],
    nms: list[SourceNode],
    scores: Operand,
    offsets: Operand,
    anchors: Operand,
) -> dict[str, Any]:
    defaults = Defaults(min_score=0.01, iou_threshold=1.0)
    for node in nms:
        defaults = Defaults(
            min_score=tidy(node.number("valid_thresh", 0.01)),
            iou_threshold=tidy(node.number("overlap_thresh", 0.5)),
            nms="agnostic" if node.flag("force_suppress") else "per_class",
            nms_topk=max(node.integer("topk", -1), 0),
        )
    table = constant(anchors).reshape(-1, 4) / ([t.width, t.height] * 2)
    fields = _heads(t, offsets, scores, table, head | {"keep_equal_score": False})
    note = "Anchors and NMS options are its own. Unless given, mean and std are GluonCV's."
    return fields | {"kind": "GluonCV SSD", "defaults": defaults, "notes": [note]}


def _heads(
    t: GraphTracer, offsets: Operand, scores: Operand, anchors: np.ndarray, head: dict[str, Any]
) -> dict[str, Any]:
    if len(scores.shape) != 3 or scores.shape[1] != len(anchors):
        raise ValueError(f"its scores {list(scores.shape)} do not fit its {len(anchors)} anchors")
    offsets = layers.reshape(t, offsets, [1, len(anchors), 4])
    return {
        "model": t.model({"boxes": offsets, "scores": scores}),
        "boxes": "boxes",
        "scores": "scores",
        "anchors": anchors,
        "head": {"activation": "none", "coding": "centre_size", "order": "xy"} | head,
        "bgr": False,
        "background": True,
    }
