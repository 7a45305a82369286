"""Serialises requests beforehand, and checks each reply against its photos' known results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ssdserve.proto import detector_pb2 as pb
from ssdserve.scripts.loadtest.protocols import WireFormat

# What only a faulty server can cause, as opposed to a busy one.
WRONG_KINDS = ("wrong_id", "wrong_count", "wrong_size", "wrong_boxes", "unparsable_reply")

_SCORE_SLACK = 0.03  # fp16 scores vary with the size of the batch that an image rides in
_IOU_SLACK = 0.1
_REMEMBERED = 64  # right answers kept for each photo and for each request


@dataclass(frozen=True)
class KnownAnswers:
    """What the idle server answered for each photo, and the rules it answered by."""

    photos: tuple[Path, ...]
    results: tuple[bytes, ...]  # serialised pb.Result, with the photo's index as its id
    template: bytes  # serialised pb.DetectRequest without images
    model: str
    model_version: str
    device: str
    min_score: float  # the highest of any label
    iou_threshold: float
    max_detections: int
    across_classes: bool  # one class can suppress or replace another


@dataclass(frozen=True)
class PreparedRequest:
    id: str
    photos: tuple[int, ...]
    payload: bytes
    right_replies: set[bytes]  # without their timing


def requests_for(reference: KnownAnswers, batch: int, wire: WireFormat) -> list[PreparedRequest]:
    """Enough full batches to carry every photo."""
    count = len(reference.photos)
    requests = []
    for first in range(0, count, batch):
        photos = tuple(index % count for index in range(first, first + batch))
        message = pb.DetectRequest.FromString(reference.template)
        message.id = f"loadtest-{first}+{batch}"
        for index in photos:
            message.images.add(id=str(index), encoded=reference.photos[index].read_bytes())
        requests.append(PreparedRequest(message.id, photos, wire.payload(message), set()))
    return requests


class Checker:
    """Bytes once found right are remembered, so that most replies cost one comparison."""

    def __init__(self, reference: KnownAnswers, wire: WireFormat) -> None:
        self._reference, self._wire = reference, wire
        self._expected = [pb.Result.FromString(result) for result in reference.results]
        self._right = [{result} for result in reference.results]

    def faults(self, request: PreparedRequest, body: bytes) -> list[str]:
        """The kind of each failed image. `body` is a reply without its timing."""
        if body in request.right_replies:
            return []
        reply = self._wire.response(body, list(map(str, request.photos)))
        if fault := self._fault_of_reply(request, reply):
            return [fault] * len(request.photos)
        found = map(self._fault_of_result, request.photos, reply.results)
        faults = [fault for fault in found if fault]
        if not faults and len(request.right_replies) < _REMEMBERED:
            request.right_replies.add(body)
        return faults

    def _fault_of_reply(self, request: PreparedRequest, reply: pb.DetectResponse) -> str | None:
        if reply.HasField("error"):
            return reply.error.code or "unknown"
        if reply.id != request.id:
            return "wrong_id"
        if len(reply.results) != len(request.photos):
            return "wrong_count"
        return "model_changed" if reply.model_version != self._reference.model_version else None

    def _fault_of_result(self, photo: int, result: pb.Result) -> str | None:
        body, expected = result.SerializeToString(), self._expected[photo]
        if body in self._right[photo]:
            return None
        if result.id != expected.id:
            return "wrong_id"
        if not result.HasField("detections"):
            return result.error.code or "unknown"
        if (result.width, result.height) != (expected.width, expected.height):
            return "wrong_size"
        ours, theirs = result.detections.detections, expected.detections.detections
        if not (self._accounts_for(ours, theirs) and self._accounts_for(theirs, ours)):
            return "wrong_boxes"
        if len(self._right[photo]) < _REMEMBERED:
            self._right[photo].add(body)
        return None

    def _accounts_for(self, found: Sequence[pb.Detection], others: Sequence[pb.Detection]) -> bool:
        """Rounding can push a box under the cut, or let a near tie in NMS go the other way. So each
        of `others` must be near the cut, or overlap one in `found` that is about as strong."""
        rules = self._reference
        cut = found[-1].score if len(found) >= rules.max_detections else rules.min_score
        overlap = min(max(rules.iou_threshold - _IOU_SLACK, 0.1), 0.7)
        return all(
            other.score <= cut + _SCORE_SLACK
            or any(
                (rules.across_classes or mine.class_id == other.class_id)
                and mine.score >= other.score - _SCORE_SLACK
                and _iou(mine.box, other.box) >= overlap
                for mine in found
            )
            for other in others
        )


def _iou(a: pb.Box, b: pb.Box) -> float:
    """With a pixel added all round, so that boxes clipped to nothing can match."""

    def area(x1: float, y1: float, x2: float, y2: float) -> float:
        return max(x2 - x1 + 2, 0) * max(y2 - y1 + 2, 0)

    shared = area(max(a.x1, b.x1), max(a.y1, b.y1), min(a.x2, b.x2), min(a.y2, b.y2))
    return shared / (area(a.x1, a.y1, a.x2, a.y2) + area(b.x1, b.y1, b.x2, b.y2) - shared or 1)
