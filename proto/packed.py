"""A ResultBatch as `PackedResults`, which neither side spends Python on for each detection."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.wire import parse
from ssdserve.results import ResultBatch
from ssdserve.schema.rows import Classes, Place, keypoints_in, row_dtype

_INT32 = np.dtype("<i4")
_FREE_CLASS_BYTES = 4096  # that any reply may spend on the model's classes
_SAVED_BYTES = 200  # of them that each detection pays for, in time that is saved


def is_worth_packing(results: ResultBatch) -> bool:
    """A packed reply names all the model's classes, and some models have thousands."""
    size = len(_serialised(results.classes))
    return size <= _FREE_CLASS_BYTES + _SAVED_BYTES * len(results.rows)


def packed_of(results: ResultBatch) -> bytes:
    """A serialised DetectResponse with only its field `packed`."""
    response, rows = pb.DetectResponse(), results.rows
    packed = response.packed
    packed.sizes, packed.offsets = results.sizes.tobytes(), results.offsets.astype(_INT32).tobytes()
    packed.rows, packed.classes = rows.tobytes(), _serialised(results.classes)
    packed.keypoints = keypoints_in(rows.dtype)
    for index, error in results.errors.items():
        packed.errors[index].CopyFrom(pb.Error(**error.to_dict()))
    if results.partial:
        packed.partial.extend(sorted(results.partial))
    if results.places:
        numbers = {place: number for number, place in enumerate(dict.fromkeys(results.places))}
        packed.places.extend(pb.Detection(region=each.region, zones=each.zones) for each in numbers)
        packed.row_places = np.array(list(map(numbers.get, results.places)), _INT32).tobytes()
    return response.SerializeToString()


def unpacked(
    response: pb.DetectResponse, ids: Sequence[str], error_of: Callable[[pb.Error], DetectError]
) -> ResultBatch:
    packed, count = response.packed, len(ids)
    try:
        rows = np.frombuffer(packed.rows, row_dtype(packed.keypoints))
        sizes = np.frombuffer(packed.sizes, _INT32).reshape(count, 2)
        offsets = np.frombuffer(packed.offsets, _INT32).reshape(count + 1)
        known = [Place(each.region or None, tuple(each.zones)) for each in packed.places]
        numbers = np.frombuffer(packed.row_places, _INT32).tolist() if known else ()
        places = list(map(known.__getitem__, numbers))
        if offsets[-1] != len(rows) or len(places) not in (0, len(rows)):
            raise ValueError
    except (ValueError, IndexError):
        message = f"the server's packed results do not fit the {count} images that were sent"
        raise DetectError(ErrorCode.INTERNAL, message) from None
    return ResultBatch(
        ids,
        sizes,
        offsets,
        rows,
        _classes_of(packed.classes),
        [(response.model, response.model_version)] * count,
        {index: error_of(packed.errors[index]) for index in sorted(packed.errors)},
        set(packed.partial),
        places,
    )


@lru_cache(maxsize=64)
def _serialised(classes: Classes) -> bytes:
    named = [pb.Detection(label=label, class_id=class_id) for label, class_id in classes.pairs]
    return pb.DetectionList(detections=named).SerializeToString()


@lru_cache(maxsize=64)
def _classes_of(data: bytes) -> Classes:
    return Classes((each.label, each.class_id) for each in parse(data, pb.DetectionList).detections)
