"""Reading a request around its files gives what protobuf gives, whatever the bytes."""

import ctypes
import mmap
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from ssdserve import DetectError
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.wire import field_head
from ssdserve.server.protocols.grpc.wire import _split_request, _to_bytes, _to_split, read_request

IMAGES_TAG = 0x1A
UNKNOWN_FIELDS = [b"\x78\x05", b"\x79" + bytes(8), b"\x7d" + bytes(4), b"\x7b\x1a\x02\x12\x00\x7c"]


def framed(tag, body):
    return field_head(tag, len(body)) + body


def image_of(chooser):
    image = pb.Image(id="é" * chooser.choice([0, 1, 200]))
    if chooser.random() < 0.8:
        image.encoded = chooser.randbytes(chooser.choice([0, 5, 127, 128, 3000, 20_000]))
    elif chooser.random() < 0.5:
        image.raw.CopyFrom(pb.RawPixels(data=b"abc", width=1, height=1))
    if chooser.random() < 0.3:
        image.options.min_score = 0.5
    return image.SerializeToString()


def request_of(chooser):
    """With repeated, reordered and unknown fields, as protobuf allows and few clients send."""
    fields = [pb.DetectRequest(id="a", timeout_ms=300).SerializeToString(), b"\x22\x02\x10\x07"]
    fields += chooser.sample(UNKNOWN_FIELDS, chooser.choice([0, 0, 2]))
    for _ in range(chooser.randrange(6)):
        pieces = [image_of(chooser) for _ in range(chooser.choice([1, 1, 1, 2]))]
        fields.append(framed(IMAGES_TAG, b"".join(pieces)))
    chooser.shuffle(fields)
    return b"".join(fields)


def rejoined(data):
    request, files, with_options = read_request(data)
    assert with_options or not any(image.HasField("options") for image in request.images)
    for index, file in enumerate(files or ()):
        assert request.images[index].WhichOneof("content") is None
        request.images[index].encoded = bytes(file)
    return request, len(files or ())


@pytest.mark.parametrize("damaged", [False, True])
def test_it_agrees_with_protobuf(damaged):
    chooser, views = random.Random(damaged), 0
    for _ in range(8000 if damaged else 2000):
        data = request_of(chooser)
        if damaged:
            at = chooser.choice([chooser.randrange(len(data)), chooser.randrange(10)])
            rest = chooser.choice([b"", data[at:], data[at + 1 :], data[at + 1 :]])
            data = data[:at] + chooser.randbytes(1) + rest
        try:
            expected = pb.DetectRequest.FromString(data)
        except DecodeError:
            with pytest.raises(DetectError, match="not a DetectRequest"):
                read_request(data)
        else:
            request, count = rejoined(data)
            assert request == expected
            views += count
    assert views > 500


def test_an_ordinary_request_is_not_copied():
    images = [pb.Image(id=f"{n}.jpg", encoded=bytes([n]) * 1000) for n in range(256)]
    data = pb.DetectRequest(id="a", images=images, options={"min_score": 0.5}).SerializeToString()
    _, files, _ = read_request(data)
    assert [file.obj is data for file in files] == [True] * 256


def test_a_small_file_does_not_keep_a_large_message_alive():
    data = pb.DetectRequest(images=[pb.Image(encoded=b"tiny")]).SerializeToString()
    request, files, _ = read_request(data + framed(0x7A, bytes(1000)))
    assert (files, request.images[0].encoded) == (None, b"tiny")


def test_no_byte_past_a_message_is_read():
    """Each message ends where a page begins that may not be touched."""
    size = 64 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    end = memory.ctypes.data + size
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
    chooser, sizes = random.Random(0), set()
    for _ in range(300):
        whole = request_of(chooser)
        for length in [*range(1, 20), *chooser.choices(range(1, len(whole)), k=20), len(whole)]:
            data = whole[:length]
            memory[size - len(data) : size] = np.frombuffer(data, np.uint8)
            sizes.add(_split_request(end - len(data), len(data), _to_split, _to_bytes))
    assert min(sizes) == -1 and max(sizes) > 0
