"""Writes the kernel's rows as a serialised DetectionList.

Setting fields one by one costs several microseconds a detection, which is more than the GPU
spends on it. A detection's floats have a fixed size on the wire, so all that comes before them
depends only on its class and region. protobuf writes that part once, as a template, and one
formatting call fills in a whole image's floats.
"""

import struct
from functools import lru_cache

from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.calls import Outcome
from ssdserve.server.planner import ServedModel

# Detection.box with its four fields, then Detection.score: each a tag and four bytes.
_FLOATS = b"\x22\x14\x0d%b\x15%b\x1d%b%%%b\x1d%b"  # the tag 0x25 is "%"
_PLACEHOLDER = _FLOATS % ((struct.pack("<f", 1),) * 5)


def encode_detections(outcome: Outcome, model: ServedModel) -> bytes:
    rows, regions = outcome.rows, outcome.regions
    columns = rows["column"].tolist()
    if regions:
        crops = zip(columns, rows["crop"].tolist(), strict=True)
        templates = [_template(model, column, regions[crop]) for column, crop in crops]
    else:
        templates = list(map(_plain_templates(model).__getitem__, columns))
    return b"".join(templates) % _floats_of(len(rows)).unpack(rows.tobytes())


@lru_cache(maxsize=256)
def _floats_of(count: int) -> struct.Struct:
    """Of that many DETECTIONs, left as bytes."""
    return struct.Struct("4s4s4s4s4s4x" * count)


@lru_cache(maxsize=64)
def _plain_templates(model: ServedModel) -> list[bytes]:
    """By column, with no region."""
    classes = enumerate(model.manifest.classes)
    return [_template(model, column, "") if kind else b"" for column, kind in classes]


@lru_cache(maxsize=8192)
def _template(model: ServedModel, column: int, region: str) -> bytes:
    kind = model.manifest.classes[column]
    assert kind is not None  # such columns are barred by their thresholds
    detection = pb.Detection(label=kind.label, class_id=kind.id, region=region)
    words = detection.SerializeToString()
    detection.MergeFromString(_PLACEHOLDER)
    entry = pb.DetectionList(detections=[detection]).SerializeToString()
    tag_and_length = entry[: -detection.ByteSize()]
    return (tag_and_length + words).replace(b"%", b"%%") + _FLOATS
