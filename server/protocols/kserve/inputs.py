"""From the input tensor and the parameters to the internal call."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ssdserve.calls.batching import ImageBatch
from ssdserve.errors import invalid, quoted
from ssdserve.inputs import RawPixels
from ssdserve.options import Options
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.frontend.call import Call, Content
from ssdserve.server.protocols.kserve.outputs import LENGTH, refuse_shared_memory
from ssdserve.server.protocols.parameters import Value, amount_of, options_of

INPUT = "images"

_HINTS = "sequence_id", "sequence_start", "sequence_end", "priority", "binary_data_output"
_MOST_ENTRIES = 256
_JPEG_START = b"\xff\xd8"
_FILES = {bytes, memoryview}


def check_request(request: Any) -> None:
    """Of a message or a struct, before anything is made for each of its entries."""
    for name, entries in ("parameters", request.parameters), ("outputs", request.outputs):
        if len(entries) > _MOST_ENTRIES:
            raise invalid(f"the request has {len(entries):,} {name}; the limit is {_MOST_ENTRIES}")
    inputs = request.inputs
    if len(inputs) != 1 or inputs[0].name != INPUT or inputs[0].datatype not in ("BYTES", "UINT8"):
        given = [f"{tensor.name}: {tensor.datatype}" for tensor in inputs[:8]]
        raise invalid(f"send one input, {INPUT!r}, of datatype BYTES or UINT8; not {quoted(given)}")
    refuse_shared_memory(inputs[0].parameters)


def images_of(
    datatype: str, shape: list[int], data: memoryview | Sequence[Content], admission: Admission
) -> list[Content]:
    """`data` is the tensor's raw form, or a list of its BYTES."""
    if datatype == "BYTES":
        return _files(shape, data, admission)
    assert isinstance(data, memoryview)
    return _rows(shape, data, admission)


class Parameters(NamedTuple):
    options: Options
    timeout: float | None  # seconds


def parameters_of(given: Mapping[str, Value]) -> Parameters:
    ours = {n: v for n, v in given.items() if n not in _HINTS and not n.startswith("triton_")}
    microseconds = amount_of("timeout", ours.pop("timeout", 0))
    return Parameters(options_of(ours), microseconds / 1e6 or None)


def call_of(
    images: list[Content],
    parameters: Parameters,
    model: str,
    request_id: str,
    timeout: float | None = None,
) -> Call:
    """`timeout` is what is left of a gRPC deadline."""
    if parameters.timeout is not None:
        timeout = min(parameters.timeout, math.inf if timeout is None else timeout)
    all_files = _FILES.issuperset(map(type, images))
    batch = ImageBatch(images, list(map(str, range(len(images)))), {}, all_files)
    return Call(batch, parameters.options, model, timeout, request_id)


def _files(
    shape: list[int], data: memoryview | Sequence[Content], admission: Admission
) -> list[Content]:
    if not shape or shape[0] < 0 or shape[1:] not in ([], [1]):
        raise invalid(f"{INPUT!r} has shape {quoted(shape)}; send [N] or [N, 1]")
    count = shape[0]
    admission.check_size(count, 0)  # before an object is made for each
    files = _unpack(data, count + 1) if isinstance(data, memoryview) else data[: count + 1]
    listed: list[Content] = [*files]
    if len(listed) != count:
        held = "more" if len(listed) > count else len(listed)
        raise invalid(f"the shape of {INPUT!r} says {count} elements, but it holds {held}")
    return listed


def _unpack(raw: memoryview, most: int) -> Iterator[memoryview]:
    end = 0
    for _ in range(most):
        if end == len(raw):
            return
        start = end + LENGTH.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise invalid(
                f"an element of {INPUT!r} runs past the tensor's end; in raw BYTES each file "
                "follows its length, as 4 little-endian bytes"
            )
        yield raw[start:end]


def _rows(shape: list[int], raw: memoryview, admission: Admission) -> list[Content]:
    """Files padded with zeros to one length, as DALI takes them, or RGB pixels."""
    pixels = len(shape) in (3, 4) and shape[-1] == 3
    if not (pixels or len(shape) in (1, 2)) or min(shape) < 0:
        raise invalid(
            f"{INPUT!r} has shape {quoted(shape)}; as UINT8, send [N, LENGTH] for files "
            "or [N, HEIGHT, WIDTH, 3] for pixels"
        )
    count, *each = shape if len(shape) % 2 == 0 else [1, *shape]
    admission.check_size(count, 0)
    if count * (size := math.prod(each)) != len(raw):
        raise invalid(f"the shape of {INPUT!r} says {count * size} bytes, but it holds {len(raw)}")
    rows = [raw[index * size : (index + 1) * size] for index in range(count)]
    if pixels:
        return [RawPixels(row, each[1], each[0], "rgb") for row in rows]
    return [_unpadded(row) for row in rows]


def _unpadded(row: memoryview) -> bytes | memoryview:
    """Zeros would pass for the rest of a JPEG that is cut short. Other files may end in zeros."""
    return row.tobytes().rstrip(b"\0") if row[:2] == _JPEG_START else row
