"""Writes the kernel's rows as a serialised DetectionList.

Setting fields one by one costs several microseconds a detection, which is more than the GPU
spends on it. A detection's floats have a fixed size on the wire, so all that comes before them
depends only on its class and region, and protobuf writes that part once.
"""

import struct
from functools import lru_cache

from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.calls import Outcome
from ssdserve.server.planner import ServedModel

_ROW = struct.Struct("=4s4s4s4s4sHH")  # a DETECTION, its floats left as bytes
# Detection.score, then Detection.box with its four fields: each a tag and four bytes.
_FLOATS = b"\x1d%b\x22\x14\x0d%b\x15%b\x1d%b%%%b"  # the last tag is 0x25, "%"
_PLACEHOLDER = _FLOATS % ((struct.pack("<f", 1),) * 5)


def encode_detections(outcome: Outcome, model: ServedModel) -> bytes:
    regions = outcome.regions
    return b"".join(
        [
            _template(model, column, regions[crop] if regions else "") % (score, x1, y1, x2, y2)
            for x1, y1, x2, y2, score, column, crop in _ROW.iter_unpack(outcome.rows.tobytes())
        ]
    )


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
