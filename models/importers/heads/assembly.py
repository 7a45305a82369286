"""Puts together what the graph shows, what its file states and what the user gives."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import onnx

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, SCORES
from ssdserve.models.importers import graph, structure
from ssdserve.models.importers.anchors import centre_form, check_spread, in_pixels, read_anchors
from ssdserve.models.importers.heads import families, other_models
from ssdserve.models.importers.heads.decoded import read_decoded
from ssdserve.models.importers.heads.entry import (
    NetworkEntry,
    find_entry,
    input_spec,
    normalised_once,
)
from ssdserve.models.importers.heads.raw import Hints, read_raw
from ssdserve.models.importers.heads.reference import in_bundles_terms
from ssdserve.models.importers.heads.tail import Reading, Tail
from ssdserve.models.importers.heads.tracing import is_on_maps
from ssdserve.models.importers.labels.files import label_rows
from ssdserve.models.importers.queries.families import activation_of, has_queries, query_family
from ssdserve.models.importers.queries.outputs import read_queries
from ssdserve.models.importers.settings import (
    ASK_LABELS,
    ASK_NORMALISATION,
    ImportSettings,
    ask_for,
)
from ssdserve.models.importers.source import (
    Source,
    SourceNetwork,
    check_input_size,
)
from ssdserve.options import MOST_DETECTIONS, NmsMode
from ssdserve.schema.model_spec import NO_NMS, Defaults, HeadSpec, ResizeSpec

_ASK_ANCHORS = "--anchors FILE: a table of its {} anchors, or a prior-box specification"
_ASK_VARIANCES = "--variances: the scale of its box offsets; most SSDs have --variances 0.1,0.2"
_ASK_ORDER = "--box-order xy or yx: which comes first in a box (PyTorch, Caffe: xy; TensorFlow: yx)"
_ASK_ACTIVATION = "--activation softmax, sigmoid or none: what turns its scores into probabilities"
_ASK_BOXES = "--boxes corners (decoded, in 0 to 1) or --boxes offsets (from anchors)"


def find_heads(network: SourceNetwork, settings: ImportSettings) -> Source:
    settings.refuse("its graph tells that itself", "num_classes")
    other_models.refuse_two_stages(network.model)
    entry = find_entry(structure.settle(network.model))
    check_input_size(*entry.size)
    tail = Tail(entry.model)
    own_anchors = network.anchors is not None and not settings.anchors
    network = _with_anchors(network, settings, tail, entry.size)
    reading = _read(network, settings, tail, entry.size)
    network = _with_graph(network, settings, reading)
    network = _with_conventions(network, settings, reading, tail, entry)
    network = _with_settings(network, settings, reading)
    network = normalised_once(network, settings, entry)
    _ask(network, settings, reading)

    head, anchors = HeadSpec(**network.head), network.anchors
    if head.coding == "corners":
        _check_corners(reading, tail, head)
        anchors = np.zeros((len(reading.tables.boxes), 4))
    assert anchors is not None
    if len(anchors) != len(reading.tables.boxes):
        raise SetupError(
            f"{settings.anchors or 'the file'} gives {len(anchors)} anchors, "
            f"but the model has {len(reading.tables.boxes)}"
        )
    if not (own_anchors or reading.decoded or head.coding == "corners"):
        check_spread(anchors, f"the anchors of {settings.anchors or 'the file'}")
    order = _by_cell(reading)
    reference = in_bundles_terms(network.reference, entry, tail, reading, head, order)
    return Source(
        kind=network.kind,
        network=_ending_at_heads(tail, reading, order),
        anchors=anchors[order],
        input=input_spec(network, entry),
        head=head,
        defaults=network.defaults or Defaults(),
        background=network.background,
        reference=reference,
        labels=network.labels,
        notes=(*network.notes, *_unstated(network, settings)),
        bgr=bool(network.bgr) != entry.swapped,
        background_column=network.background_column,
    )


def _with_anchors(
    network: SourceNetwork, settings: ImportSettings, tail: Tail, size: tuple[int, int]
) -> SourceNetwork:
    """From the user's file, or from an output that is the same for every picture."""
    if settings.anchors:
        most = sum(prod(tail.shapes[name]) for name in (*tail.maps, *tail.outputs)) // 4
        anchors, form = read_anchors(settings.anchors, *size, most)
        note = (
            f"Anchors are from {settings.anchors.name}, read as {form}. "
            "The check cannot tell if they are this model's: look at its boxes."
        )
        return replace(network, anchors=anchors, notes=(*network.notes, note))
    fixed = (tail.constants[name].squeeze() for name in tail.outputs if name in tail.constants)
    tables = [each for each in fixed if each.ndim == 2 and (each.shape[1] == 4 or len(each) == 2)]
    if network.anchors is not None or not tables:
        return network
    table, head = tables[0].astype(np.float64), dict[str, Any]()
    if table.shape[1] != 4:  # as Caffe's PriorBox gives them
        variances = tuple(float(f"{each:.6g}") for each in table[1, :4])
        table, head = centre_form(table[0].reshape(-1, 4)), {"order": "xy", "variances": variances}
    elif (table[:, 2:] > table[:, :2]).all():
        table = centre_form(table)
        head = {"coding": "corner_size", "order": "xy", "variances": (1.0, 1.0, 1.0, 1.0)}
    table /= np.tile(size, 2) if in_pixels(table) else 1
    coding = "its corners" if "coding" in head else "its centre and size"
    note = (
        f"Anchors are one of its outputs; a box is taken to move {coding} (--boxes, --variances)."
    )
    return replace(
        network, anchors=table, head={**head, **network.head}, notes=(*network.notes, note)
    )


def _read(
    network: SourceNetwork, settings: ImportSettings, tail: Tail, size: tuple[int, int]
) -> Reading:
    keypoints = _first(settings.keypoints, network.head.get("keypoints"))
    sizes = [size, network.photo_size] if network.photo_size else [size]
    if has_queries(tail.model) and (found := read_queries(tail, sizes)):
        settings.refuse("a transformer's queries are boxes", "boxes", "keypoints")
        return found
    arithmetic = any(name in tail.makers and not is_on_maps(tail, name) for name in tail.outputs)
    stated = network.boxes and network.anchors is not None
    if (
        arithmetic
        and not (stated or settings.boxes)
        and (found := read_decoded(tail, sizes, keypoints, network.reference.quantised))
    ):
        return found
    count = None if network.anchors is None else len(network.anchors)
    if found := read_raw(tail, Hints(network.boxes, network.scores, count, keypoints)):
        return found
    raise other_models.not_understood(tail)


def _with_graph(
    network: SourceNetwork, settings: ImportSettings, reading: Reading
) -> SourceNetwork:
    if reading.decoded or settings.boxes == "corners":
        settings.refuse("its boxes come decoded", "anchors", "variances")
    if reading.decoded:
        settings.refuse("its decoder tells the order", "box_order")
    activation = reading.head.get("activation")
    if activation and settings.activation not in (None, "none", activation):
        settings.refuse(f"its scores already pass through a {activation}", "activation")
    if reading.unreported is not None:
        column = min(reading.unreported, default=0)
        network = replace(network, background=bool(reading.unreported), background_column=column)
    return replace(
        network,
        anchors=_first(reading.anchors, network.anchors),
        head={**network.head, **reading.head},
        defaults=reading.defaults or network.defaults,
        notes=(*network.notes, *reading.notes),
    )


def _with_conventions(
    network: SourceNetwork,
    settings: ImportSettings,
    reading: Reading,
    tail: Tail,
    entry: NetworkEntry,
) -> SourceNetwork:
    if not (network.mean or settings.mean) and (shown := entry.file_normalisation()):
        note = f"It normalises inside, and is taken to want pixels in 0 to {255 / shown[1][0]:g}."
        network = replace(network, mean=shown[0], std=shown[1], notes=(*network.notes, note))
    if reading.head.get("coding") == "queries":
        return _as_a_transformer(network, settings, reading, tail)
    has_own_anchors = network.anchors is not None and not reading.decoded
    if has_own_anchors or not (family := families.family_of(reading, tail)):
        return network
    if not reading.decoded:
        anchors, head = family.decoding(reading, entry.size)
        network = replace(network, anchors=anchors, head={**head, **network.head})
    note = f"Its heads are laid out as {family.name}'s, whose input and NMS are assumed."
    return replace(
        network,
        kind=f"{network.kind}, {family.name} heads",
        mean=network.mean or family.normalisation[0],
        std=network.std or family.normalisation[1],
        bgr=_first(network.bgr, family.bgr),
        resize=network.resize or family.resize,
        defaults=network.defaults or family.defaults,
        background=bool(network.background),
        labels=network.labels or (label_rows(family.labels) if family.labels else None),
        notes=(*network.notes, note),
    )


def _as_a_transformer(
    network: SourceNetwork, settings: ImportSettings, reading: Reading, tail: Tail
) -> SourceNetwork:
    family, (queries, columns) = query_family(tail.model), reading.tables.scores.shape
    activation = (
        network.head.get("activation")
        or settings.activation
        or activation_of(tail.model, reading.numbering.names[0])
    )
    softmax = activation == "softmax"  # whose last column stands for no object
    nms: NmsMode = "best_class" if softmax else "per_class"
    defaults = Defaults(0.0, min(queries, MOST_DETECTIONS), NO_NMS, nms)
    note = f"Its layers are those of {family.name}, whose input is assumed."
    return replace(
        network,
        head={**network.head, "activation": activation},
        mean=network.mean or family.normalisation[0],
        std=network.std or family.normalisation[1],
        bgr=bool(network.bgr),
        resize=network.resize or ResizeSpec(antialias=True),
        defaults=network.defaults or defaults,
        reference=replace(network.reference, defaults=network.defaults or defaults),
        background=softmax,
        background_column=(columns - 1) * softmax,
        notes=(*network.notes, *[note] * (not network.mean)),
    )


def _with_settings(
    network: SourceNetwork, settings: ImportSettings, reading: Reading
) -> SourceNetwork:
    given = {
        "coding": "centre_size" if settings.boxes == "offsets" else settings.boxes,
        "order": settings.box_order,
        "variances": settings.variances,
        "activation": None if "activation" in reading.head else settings.activation,
    }
    return replace(
        network,
        head={**network.head, **{name: value for name, value in given.items() if value}},
        mean=settings.mean or network.mean,
        std=settings.std or network.std,
        bgr=_first(settings.bgr, network.bgr),
        resize=network.resize or (ResizeSpec() if settings.fit else None),
    )


def _ask(network: SourceNetwork, settings: ImportSettings, reading: Reading) -> None:
    head = network.head
    known = reading.on_maps or "coding" in head or network.anchors is not None
    coded = known and head.get("coding") != "corners"
    questions = {
        ASK_LABELS: not (settings.labels or network.labels),
        ASK_NORMALISATION: not network.mean,
        _ASK_ACTIVATION: "activation" not in head,
        _ASK_BOXES: not known,
        _ASK_ANCHORS.format(len(reading.tables.boxes)): coded and network.anchors is None,
        _ASK_VARIANCES: coded and "variances" not in head,
        _ASK_ORDER: "order" not in head
        and not (network.boxes and "variances" in head and not settings.variances),
    }
    if any(questions.values()):
        raise ask_for(*(question for question, is_open in questions.items() if is_open))


def _unstated(network: SourceNetwork, settings: ImportSettings) -> tuple[str, ...]:
    facts = {
        "its channel order (--bgr)": network.bgr,
        "how photos are fitted to it (--fit)": network.resize,
        "its NMS (--iou-threshold, --nms)": network.defaults or settings.iou_threshold,
    }
    unknown = [fact for fact, value in facts.items() if value is None]
    return (f"Check above what the file does not tell: {'; '.join(unknown)}.",) if unknown else ()


def _check_corners(reading: Reading, tail: Tail, head: HeadSpec) -> None:
    answer = reading.answer(tail.run(tail.outputs), head)
    boxes = answer.boxes[:, :4]
    if (boxes[:, 2:] >= boxes[:, :2]).mean() < 0.9 or np.median(np.abs(boxes)) > 2:
        raise SetupError("--boxes corners does not fit: its boxes are not corners in 0 to 1")


def _by_cell(reading: Reading) -> np.ndarray:
    """The rows in the order of level, cell and anchor, in which a convolution can write them."""
    if not reading.on_maps:
        return np.arange(len(reading.tables.boxes))
    maps = reading.numbering.tensors(reading.tables.boxes[:, 0])
    _, firsts, levels = np.unique(maps, return_index=True, return_inverse=True)
    return np.lexsort((*reading.places.T[:2], firsts[levels]))


def _ending_at_heads(tail: Tail, reading: Reading, order: np.ndarray) -> onnx.ModelProto:
    boxes, scores, *more = (part[order] for part in reading.tables.parts)
    builder, image = graph.Builder(tail.model), tail.model.graph.input[0]
    numbering = reading.numbering
    if reading.keypoint_line != (1, 0):  # which will be folded into the convolutions
        lined = {}
        for index in np.unique(numbering.tensors(reading.tables.keypoints[:, 0])):
            name, channels = numbering.names[index], numbering.shapes[index][1]
            gain, shift = (np.full((channels, 1, 1), x, np.float32) for x in reading.keypoint_line)
            lined[name] = builder.add("Add", builder.add("Mul", name, gain), shift)
        numbering = numbering.renamed(lined)
    names = {
        numbering.gather(builder, np.hstack([boxes, *more])): BOXES,
        numbering.gather(builder, scores): SCORES,
    }
    return graph.with_ends(tail.model, image.name, graph.shape_of(image), names)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
