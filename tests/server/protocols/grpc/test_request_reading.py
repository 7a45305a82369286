"""Reading a request around its files gives what protobuf gives, whatever the bytes."""

import random
from types import SimpleNamespace

import pytest
from google.protobuf.message import DecodeError

from ssdserve import DetectError, RawPixels
from ssdserve.limits import Limits
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto import inference_pb2
from ssdserve.proto.options import options_from
from ssdserve.proto.wire import field_head
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.protocols.grpc.kserve import _split
from ssdserve.server.protocols.grpc.requests import call_of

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


def read(data):
    return call_of(data, SimpleNamespace(), None, Admission(Limits()))[0]


def as_we_read_it(data):
    call = read(data)
    images = [
        (id_, None if isinstance(content, DetectError) else (content, call.images.options.get(at)))
        for at, (id_, content) in enumerate(zip(call.images.ids, call.images.contents, strict=True))
    ]
    return call.id, call.model, call.timeout, call.options, images


def as_protobuf_reads_it(data):
    def image_of(image):
        raw, content = image.raw, image.encoded
        if image.HasField("raw"):
            format = ["unspecified", "rgb", "bgr", "grey", "nv12", "unknown"][min(raw.format, 5)]
            content = RawPixels(raw.data, raw.width, raw.height, format)
        try:
            return content, options_from(image.options) if image.HasField("options") else None
        except DetectError:
            return None

    message = pb.DetectRequest.FromString(data)
    timeout = message.timeout_ms / 1e3 if message.HasField("timeout_ms") else None
    images = [(image.id, image_of(image)) for image in message.images]
    return message.id, message.model, timeout, options_from(message.options), images


@pytest.mark.parametrize("damaged", [False, True])
def test_it_agrees_with_protobuf(damaged):
    chooser, read_whole = random.Random(damaged), 0
    for _ in range(4000 if damaged else 1000):
        data = request_of(chooser)
        if damaged:
            at = chooser.choice([chooser.randrange(len(data)), chooser.randrange(10)])
            rest = chooser.choice([b"", data[at:], data[at + 1 :], data[at + 1 :]])
            data = data[:at] + chooser.randbytes(1) + rest
        try:
            expected = as_protobuf_reads_it(data)
        except (DecodeError, DetectError):
            try:  # an image's own options may be what is damaged, and then it fails alone
                assert None in [content for _, content in as_we_read_it(data)[-1]]
            except DetectError as error:
                assert error.code == "invalid_argument"
        else:
            assert as_we_read_it(data) == expected
            read_whole += 1
    assert read_whole > 500


@pytest.mark.parametrize("size", [2**14 - 1, 2**14, 2**14 + 129, 2**21 - 1, 2**21])
@pytest.mark.parametrize("id_", ["", "é", "x" * 127, "x" * 128])
def test_files_whose_lengths_take_two_three_or_four_bytes(size, id_):
    images = [pb.Image(id=id_, encoded=bytes(size), options=own) for own in (None, {"nms": 1})]
    data = pb.DetectRequest(images=images).SerializeToString()
    assert as_we_read_it(data) == as_protobuf_reads_it(data)


def test_an_ordinary_request_is_not_copied():
    images = [pb.Image(id=f"{n}.jpg", encoded=bytes([n]) * 1000) for n in range(255)]
    images.append(pb.Image(raw={"data": b"abc", "width": 1, "height": 1, "format": 1}))
    data = pb.DetectRequest(id="a", images=images, options={"min_score": 0.5}).SerializeToString()
    *files, pixels = read(data).images.contents
    assert [view.obj is data for view in [*files, pixels.data]] == [True] * 256


@pytest.mark.parametrize("tag", [0x7A, 0x0A], ids=["unknown", "overridden"])
def test_a_small_file_does_not_keep_a_large_message_alive(tag):
    data = pb.DetectRequest(id="a", images=[pb.Image(encoded=b"tiny")]).SerializeToString()
    (file,) = read(framed(tag, bytes(1000)) + data).images.contents
    assert file == b"tiny" and len(file.obj) < 100


def test_open_inference_finds_its_tensor_wherever_it_stands():
    chooser, views = random.Random(0), 0
    for _ in range(500):
        tensor = chooser.choice([chooser.randbytes(300), framed(0x3A, bytes(200))])
        fields = [framed(0x3A, tensor)] * chooser.choice([0, 1, 1, 1, 2])
        fields += [framed(0x1A, b"id"), framed(0x2A, framed(0x0A, b"images"))]
        fields += chooser.sample([*UNKNOWN_FIELDS, framed(0x0A, b"det")], chooser.randrange(2))
        chooser.shuffle(fields)
        if parts := _split(data := b"".join(fields)):
            message = inference_pb2.ModelInferRequest.FromString(parts[0])
            message.MergeFrom(type(message)(id=parts[1], raw_input_contents=[bytes(parts[2])]))
            assert message == inference_pb2.ModelInferRequest.FromString(data)
            views += parts[2].obj is data
    assert views > 30
