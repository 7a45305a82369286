"""Reads a DetectRequest and leaves its files where they are.

protobuf would copy each file twice, into its message and out again, and copying is most of a
front end's work. So this finds the files on the wire, and protobuf parses everything around them.
"""

from ssdserve.proto import detector_pb2 as pb
from ssdserve.server.grpc_fields import DELIMITED, delimited, parse, skip_value, varint

_IMAGES = pb.DetectRequest.IMAGES_FIELD_NUMBER << 3 | DELIMITED
_ID, _ENCODED, _OPTIONS = (
    pb.Image.DESCRIPTOR.fields_by_name[name].number << 3 | DELIMITED
    for name in ("id", "encoded", "options")
)
_MOST_FIELDS = 1024  # walked here, where a field costs a hundred times what it does in protobuf

Files = dict[int, memoryview]  # by the index of their image


def read_request(data: bytes) -> tuple[pb.DetectRequest, Files]:
    """The message without the files, which are views of `data`. Any may stay in the message."""
    parts, files = _split(data)
    # The views keep all of `data` alive, and only they count towards the queue's limit.
    if 2 * sum(map(len, files.values())) <= len(data):
        return parse(data, pb.DetectRequest), {}
    return parse(b"".join(parts), pb.DetectRequest), files


def _split(data: bytes) -> tuple[list[memoryview | bytes], Files]:
    view, size = memoryview(data), len(data)
    parts: list[memoryview | bytes] = []
    files: Files = {}
    kept = at = index = 0  # `parts` stands for data[:kept]
    for _ in range(_MOST_FIELDS):
        field = at
        tag, at = varint(data, at)
        if tag != _IMAGES:
            at = skip_value(data, tag, at)
        else:
            length, start = varint(data, at)
            at = start + length
            if at <= size and (spans := _file_of(data, start, at)):
                before, first, last = spans
                if kept < field:
                    parts.append(view[kept:field])
                parts.append(delimited(_IMAGES, data[start:before] + data[last:at]))
                files[index], kept = view[first:last], at
            index += 1
        if at >= size:
            break
    return [*parts, view[kept:]], files


def _file_of(data: bytes, at: int, end: int) -> tuple[int, int, int] | None:
    """Where an image's `encoded` field starts, and where its bytes start and end. Only for the
    order that protobuf writes: any id, the file, any options."""
    if at < end and data[at] == _ID:
        at = sum(varint(data, at + 1))
    if at >= end or data[at] != _ENCODED:
        return None
    length, first = varint(data, at + 1)
    after = last = first + length
    if last < end and data[last] == _OPTIONS:
        after = sum(varint(data, last + 1))
    return (at, first, last) if after == end else None
