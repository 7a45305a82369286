"""From a model file and the user's settings to a bundle."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.check import check_bundle
from ssdserve.models.bundle.manifest import ClassLabel, Manifest, decode_manifest, format_for
from ssdserve.models.importers import graph
from ssdserve.models.importers.labels.files import LabelFile, label_rows, read_labels
from ssdserve.models.importers.labels.fitting import fit_labels
from ssdserve.models.importers.network.finishing import finish_network
from ssdserve.models.importers.network.precision import with_precision
from ssdserve.models.importers.recognise import default_name, read_source
from ssdserve.models.importers.settings import ASK_LABELS, ImportSettings, ask_for, check_name
from ssdserve.models.importers.source import Reference, Source
from ssdserve.schema.model_spec import Defaults, InputSpec, ResizeSpec, Spec

# No import's defaults are under these. At a score of 0.3, most boxes are not objects; and a file's
# own cap, often 10, would cut a crowd short.
LEAST_SCORE = 0.5
LEAST_BOXES = 100

_Spec = TypeVar("_Spec", bound=Spec)


@dataclass(frozen=True)
class Conversion:
    bundle: Bundle
    kind: str
    notes: tuple[str, ...]
    reference: Reference
    background: int | None  # the score column that the source never reports
    bgr: bool  # the source takes blue first; a bundle never does


def import_model(source: Path, settings: ImportSettings) -> Bundle:
    """Raises SetupError, naming the cause or the setting that is missing."""
    return convert(source, settings).bundle


def convert(
    path: Path,
    settings: ImportSettings,
    photos: Callable[[InputSpec], Iterable[np.ndarray]] = lambda _spec: (),
) -> Conversion:
    """`photos` gives the user's as network inputs, to be tried for overflow with the samples."""
    if (settings.mean is None) != (settings.std is None):
        raise SetupError("--mean and --std go together: give both")
    check_name(name := settings.name or default_name(path))
    labels = _given_labels(settings)
    source = read_source(path, settings)
    if not (labels := labels or source.labels):
        raise ask_for(ASK_LABELS)
    network = finish_network(source.network, source.bgr, source.head.coding == "queries")
    columns = graph.shape_of(network.graph.output[1])[2]
    classes = _classes(source, labels, columns)
    resize = _resize(source.input.resize, settings)
    manifest = Manifest(
        format_version=format_for(source.head),
        name=name,
        input=_with(source.input, resize=resize),
        head=source.head,
        classes=classes,
        defaults=_defaults(source, settings),
    )
    manifest = decode_manifest(msgspec.json.encode(manifest))  # only decoding checks the ranges

    notes, precision = source.notes, settings.precision
    if source.background is None and classes[0] is None:
        notes += ("Going by the labels, its first score column is the background.",)
    anchors = np.ascontiguousarray(source.anchors, np.float32)
    bundle = Bundle(_with(manifest, precision=precision), anchors, network.SerializeToString())
    check_bundle(bundle)
    if not precision:
        bundle, note = with_precision(bundle, lambda: photos(manifest.input))
        notes += (note,) if note else ()
    background = source.background_column if source.background else None
    return Conversion(bundle, source.kind, notes, source.reference, background, source.bgr)


def _classes(source: Source, labels: LabelFile, columns: int) -> tuple[ClassLabel | None, ...]:
    if source.background and (at := source.background_column):
        try:
            classes = fit_labels(labels, columns - 1, background=False)
        except SetupError:  # the labels may have a row for the background, in its place
            classes = fit_labels(labels, columns, background=False)
            return *classes[:at], None, *classes[at + 1 :]
        later = (each and ClassLabel(each.id + 1, each.label) for each in classes[at:])
        return *classes[:at], None, *later
    if labels is source.labels and source.background is False and len(labels.names) == columns:
        return fit_labels(labels, columns, None)  # its own first class may be called "-"
    classes = fit_labels(labels, columns, source.background)
    if source.head.activation == "softmax" and all(classes) and source.background is None:
        return fit_labels(labels, columns, background=True)  # a softmax always has one
    return classes


def _resize(stated: ResizeSpec, settings: ImportSettings) -> ResizeSpec:
    resize = _with(stated, fit=settings.fit, fill=settings.fill, placement=settings.placement)
    if resize.fit == "stretch":
        settings.refuse("it stretches photos, unless you add --fit letterbox", "fill", "placement")
    return resize


def _given_labels(settings: ImportSettings) -> LabelFile | None:
    if isinstance(settings.labels, Path):
        return read_labels(settings.labels)
    return label_rows(settings.labels) if settings.labels else None


def _defaults(source: Source, settings: ImportSettings) -> Defaults:
    # Exports keep nearly every box, for the sake of mAP, and leave the threshold to the caller.
    useful = _with(
        source.defaults,
        min_score=max(source.defaults.min_score, LEAST_SCORE),
        max_detections=max(source.defaults.max_detections, LEAST_BOXES),
    )
    return _with(
        useful,
        min_score=settings.min_score,
        iou_threshold=settings.iou_threshold,
        max_detections=settings.max_detections,
        nms=settings.nms,
        nms_topk=settings.nms_topk,
    )


def _with(spec: _Spec, **changes: Any) -> _Spec:
    """A copy with those of the changes that are not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    return msgspec.structs.replace(spec, **given)
