"""Reads a serialised DetectRequest into the internal call, leaving the images inside it.

protobuf would copy each file twice, into its message and out again. So a message in the form that
every protobuf library writes is read here. Any other is first put into that form by protobuf.
"""

from collections.abc import Container, Iterable
from struct import Struct
from typing import Any

from google.protobuf.message import Message

from ssdserve.calls.batching import ImageBatch
from ssdserve.inputs import RawPixels
from ssdserve.options import NO_OPTIONS
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_from
from ssdserve.proto.wire import DELIMITED, parse, varint
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.frontend.call import Call, Content
from ssdserve.server.frontend.service import Request
from ssdserve.server.protocols.parameters import OptionsCache

_UINT32 = 0xFFFFFFFF
_ID_TAG = pb.Image.ID_FIELD_NUMBER << 3 | DELIMITED
_ENCODED_TAG = pb.Image.ENCODED_FIELD_NUMBER << 3 | DELIMITED
_first_four_bytes = Struct("<I").unpack_from
_FORMATS: dict[int, Any] = {
    number: name.removeprefix("PIXEL_FORMAT_").lower() for name, number in pb.PixelFormat.items()
}
_known_options = OptionsCache(lambda sent: options_from(parse(sent, pb.Options)))


def _tags_of(kind: type[Message]) -> dict[int, str]:
    """Each field's name by its tag, for a message of integers and length-delimited fields."""
    tags = {}
    for field in kind.DESCRIPTOR.fields:
        delimited = field.type in (field.TYPE_MESSAGE, field.TYPE_STRING, field.TYPE_BYTES)
        tags[field.number << 3 | (DELIMITED if delimited else 0)] = field.name
    return tags


_REQUEST, _IMAGE, _PIXELS = map(_tags_of, (pb.DetectRequest, pb.Image, pb.RawPixels))


def _fields_of(
    message: memoryview, names: dict[int, str], repeated: Container[str] = (), most: int = 0
) -> dict[str, Any]:
    """Integers, views of the delimited fields, and for each `repeated` field a list of at most
    `most` views. Raises LookupError for a field that is unknown, given twice or cut short."""
    fields: dict[str, Any] = {}
    value: Any
    at, end = 0, len(message)
    while at < end:
        tag, value = message[at], message[at + 1]
        if value < 0x80:
            at += 2
        elif (second := message[at + 2]) >= 0x80 and (third := message[at + 3]) < 0x80:
            value, at = value & 0x7F | (second & 0x7F) << 7 | third << 14, at + 4  # a photo's size
        else:
            value, at = varint(message, at + 1)
        if tag & 7 == DELIMITED:
            value = message[at : (at := at + value)]
        if (name := names[tag]) not in fields:
            fields[name] = [value] if name in repeated else value
        elif name in repeated and len(fields[name]) < most:
            fields[name].append(value)
        else:
            raise LookupError
    if at > end:
        raise LookupError
    return fields


def call_of(
    data: bytes, request: Request, timeout: float | None, admission: Admission
) -> tuple[Call, bool]:
    """Also gives whether the reply is to be packed. `timeout` is what is left of the gRPC
    deadline. It sets `request.id` as soon as that is known."""
    try:
        return _read(data, request, timeout, admission.limits.max_request_images)
    except (LookupError, UnicodeDecodeError):
        message = parse(data, pb.DetectRequest)
    request.id = message.id
    admission.check_size(len(message.images), 0)
    message.DiscardUnknownFields()
    return _read(message.SerializeToString(), request, timeout, len(message.images))


def _read(data: bytes, request: Request, timeout: float | None, most: int) -> tuple[Call, bool]:
    fields = _fields_of(memoryview(data), _REQUEST, ("images",), most)
    request.id, model = str(fields.get("id", b""), "utf-8"), str(fields.get("model", b""), "utf-8")
    images, own = _images(fields.get("images", ()))
    if "timeout_ms" in fields:
        seconds = (fields["timeout_ms"] & _UINT32) / 1e3
        timeout = seconds if timeout is None else min(seconds, timeout)
    shared = fields.get("options")
    options = (
        _known_options.read(bytes(shared or b""), own, images) if shared or own else NO_OPTIONS
    )
    return Call(images, options, model, timeout, request.id), bool(fields.get("packed"))


def _images(messages: Iterable[memoryview]) -> tuple[ImageBatch, dict[int, bytes]]:
    """Also gives the options of those that have their own, by index."""
    images, own = ImageBatch([], [], {}), {}
    for message in messages:
        # As a rule an image is a short id, if any, and a file of 16 kB to 2 MB.
        at = 2 + message[1] if message and message[0] == _ID_TAG else 0
        if at < 0x82 and 1 << 14 <= (size := len(message) - at - 4) < 1 << 21:
            length = size & 0x7F | size << 1 & 0x7F00 | size << 2 & 0x7F0000 | 0x8080
            if _first_four_bytes(message, at)[0] == _ENCODED_TAG | length << 8:
                images.ids.append(str(message[2:at], "utf-8"))
                images.contents.append(message[at + 4 :])
                continue
        image = _fields_of(message, _IMAGE)
        if "options" in image:
            own[len(images.ids)] = image["options"].tobytes()
        images.all_files &= "raw" not in image
        images.contents.append(_content(image))
        images.ids.append(str(image.get("id", b""), "utf-8"))
    return images, own


def _content(image: dict[str, Any]) -> Content:
    if "raw" not in image:
        return image.get("encoded", b"")
    if "encoded" in image:
        raise LookupError  # protobuf keeps whichever came last
    raw = _fields_of(image["raw"], _PIXELS)
    width, height, format = (raw.get(name, 0) & _UINT32 for name in ("width", "height", "format"))
    return RawPixels(raw.get("data", b""), width, height, _FORMATS.get(format, "unknown"))
