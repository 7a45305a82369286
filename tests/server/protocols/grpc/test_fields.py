"""The walk over a large message's fields, against protobuf's own parser."""

import random
from contextlib import suppress

import pytest

from ssdserve import DetectError
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto import inference_pb2, wire
from ssdserve.proto.wire import check_field_count


def count_of(message):
    total = 0
    for field, value in message.ListFields():
        values = value if field.is_repeated else [value]
        total += len(values) + sum(count_of(v) for v in values if field.message_type)
    return total


def some_request(chance):
    def options():
        labels = {"labels": ["\x1a\0" * chance.randrange(200)] * chance.randrange(5)}
        return {"labels": labels, "min_score": chance.random(), "nms_topk": -1}

    images = [
        {"encoded": b"\x1a\0" * chance.randrange(1, 20_000), "options": options()}
        for _ in range(chance.randrange(6))
    ]
    return pb.DetectRequest(id="a", images=images, options=options(), timeout_ms=2**32 - 1)


def test_it_counts_what_protobuf_would_build(monkeypatch):
    chance = random.Random(0)
    for _ in range(50):
        message = some_request(chance)
        monkeypatch.setattr(wire, "_MOST_FIELDS", count_of(message))
        check_field_count(message.SerializeToString(), message.DESCRIPTOR)
        message.images.add()
        with pytest.raises(DetectError, match="other fields"):
            check_field_count(message.SerializeToString(), message.DESCRIPTOR)


def test_packed_numbers_count_too():
    message = inference_pb2.ModelInferRequest(inputs=[{"shape": [0] * 300_000}])
    with pytest.raises(DetectError, match="other fields"):
        check_field_count(message.SerializeToString(), message.DESCRIPTOR)


def test_any_bytes_end_the_walk_with_no_other_error():
    chance, walked = random.Random(1), 0
    for _ in range(2000):
        data = chance.randbytes(chance.randrange(40)) + b"\xff" * chance.randrange(12)
        with suppress(DetectError):
            check_field_count(b"\x1a\x20" + data, pb.DetectRequest.DESCRIPTOR)
            walked += 1
    assert walked > 1500
