"""JPEG through Pillow's libjpeg codec.

The codec is called directly, not through `Image.open`: that parses metadata which may be broken,
and can finish a truncated file only by a switch that is shared by every thread in the process.
"""

import random
import re
from dataclasses import dataclass
from struct import unpack_from

from PIL import Image
from xxhash import xxh3_128_digest

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits, check_pixels
from ssdserve.preprocess.exif import orientation_of
from ssdserve.preprocess.pillow.image import HostImage, corrupt, rgb_pixels, truncated

_SOI, _EOI, _SOS, _APP1, _DHP, _JPEG_LS = 0xD8, 0xD9, 0xDA, 0xE1, 0xDE, 0xF7
_FRAMES = {0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA}
_PROGRESSIVE = {0xC2, 0xCA}
_UNSUPPORTED = {
    0xCB: "a lossless arithmetic-coded JPEG",
    _JPEG_LS: "a JPEG-LS image",
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, _DHP), "a hierarchical JPEG"),
}
# Pillow's mode, and how it reads libjpeg's samples, by the number of components.
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}
# Searching for this steps over junk, fill bytes, stuffed bytes and restart markers alike.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_SEARCH_BYTES = 1 << 18
_END = b"\xff\xd9"
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"\xfe")


@dataclass(frozen=True, slots=True)
class _Frame:
    width: int
    height: int
    components: int
    progressive: bool


@dataclass(frozen=True, slots=True)
class _Outline:
    frame: _Frame
    orientation: int
    last_scan: int  # where its entropy-coded data starts
    all_scans: bool  # every coefficient of every component has had its final scan
    usable_bytes: int  # the file, less any segment that it ends in the middle of


def jpeg_size(data: bytes, limits: Limits) -> tuple[int, int]:
    frame = _outline(data, limits).frame
    return frame.width, frame.height


def decode_jpeg(data: bytes, limits: Limits, allow_partial: bool) -> HostImage:
    outline = _outline(data, limits)
    image = _decode(data, outline.frame)
    if image is not None:
        return HostImage(rgb_pixels(image), outline.orientation, partial=False)

    # The end marker is missing, and perhaps more. If the last scan is whole, libjpeg never uses
    # what follows it: noise put there changes no pixel. A final FF is half a marker: a real cut.
    may_be_whole = outline.all_scans and not data.endswith(b"\xff")
    if not (may_be_whole or allow_partial):
        raise truncated("JPEG", usable=True)
    data = data[: outline.usable_bytes]
    noisy = _digest_with_noise(data, outline) if may_be_whole else None
    image = _decode(data + _END, outline.frame)
    if image is None:
        raise truncated("JPEG", usable=False)
    pixels = rgb_pixels(image)
    partial = noisy != xxh3_128_digest(pixels.data)
    if partial and not allow_partial:
        raise truncated("JPEG", usable=True)
    return HostImage(pixels, outline.orientation, partial)


def _decode(data: bytes, frame: _Frame) -> Image.Image | None:
    """None if libjpeg runs out of data."""
    mode, stored_mode = _MODES[frame.components]
    image = Image.new(mode, (frame.width, frame.height), None)
    try:
        image.frombytes(data, "jpeg", stored_mode, "")
    except ValueError as error:
        if "not enough" in str(error):
            return None
        raise corrupt("JPEG", "libjpeg cannot decode its tables or scans") from error
    return image


def _digest_with_noise(data: bytes, outline: _Outline) -> bytes | None:
    # A file cut between two restart intervals reads on only after the marker that is due.
    restarts = sum(data.count(bytes((0xFF, 0xD0 + n)), outline.last_scan) for n in range(8))
    restart = bytes((0xFF, 0xD0 + restarts % 8))
    image = _decode(b"".join((data, _NOISE, restart, _NOISE, _END)), outline.frame)
    return None if image is None else xxh3_128_digest(rgb_pixels(image).data)


def _outline(data: bytes, limits: Limits) -> _Outline:
    """Walks the segments as libjpeg will, so that limits are checked before it allocates."""
    frame = None
    orientation = segments = scans = last_scan = 0
    finished: set[tuple[int, int]] = set()  # (component, coefficient)
    position, usable_bytes = 2, len(data)
    while found := _next_marker(data, position):
        position = found.end()
        marker = data[position - 1]
        if marker == _EOI and frame:
            if not scans:
                raise corrupt("JPEG", "it ends before its first scan")
            break
        segments += 1
        _check_count(segments, limits.max_jpeg_segments, "segments")
        if marker in (_SOI, _EOI):
            continue
        start = position + 2
        position += max(2, int.from_bytes(data[position:start]))
        if position > len(data):
            usable_bytes = found.start()
            break
        if marker == _SOS:
            if frame is None:
                raise corrupt("JPEG", "a scan comes before the frame header")
            scans, last_scan = scans + 1, position
            _check_count(scans, limits.max_jpeg_scans, "scans")
            finished |= _finished_by(data[start:position], frame)
            if scans == 1 and not frame.progressive and data[start] == frame.components:
                break  # the only scan: nothing needs the pass over its data
        elif scans:
            continue
        elif marker in _FRAMES:
            if frame:
                raise corrupt("JPEG", "it has two frame headers")
            frame = _frame(marker, data[start:position], limits)
        elif marker in _UNSUPPORTED:
            raise _unsupported(_UNSUPPORTED[marker])
        elif marker == _APP1 and not orientation and data.startswith(b"Exif\0\0", start, position):
            orientation = orientation_of(data[start + 6 : position])
    if frame is None or not scans:
        if data.endswith(_END) and usable_bytes == len(data):
            raise corrupt("JPEG", "it has no frame header")
        raise truncated("JPEG", usable=False)
    all_scans = len(finished) >= frame.components * (64 if frame.progressive else 1)
    return _Outline(frame, orientation or 1, last_scan, all_scans, usable_bytes)


def _next_marker(data: bytes, position: int) -> re.Match[bytes] | None:
    """A piece at a time: a search holds the interpreter's lock, for seconds in a file of FFs."""
    for start in range(position, len(data), _SEARCH_BYTES):
        if found := _MARKER.search(data, start, start + _SEARCH_BYTES + 1):
            return found
    return None


def _frame(marker: int, header: bytes, limits: Limits) -> _Frame:
    if len(header) < 6:
        raise corrupt("JPEG", "its frame header is too short")
    bits, height, width, components = unpack_from(">BHHB", header)
    if bits != 8:
        raise _unsupported(f"a {bits}-bit JPEG")
    if components not in _MODES:
        raise _unsupported(f"a JPEG with {components} colour components")
    if not width:
        raise corrupt("JPEG", "its width is 0")
    if not height:
        raise _unsupported("a JPEG whose height comes after its data (DNL)")
    check_pixels(width, height, limits)
    return _Frame(width, height, components, marker in _PROGRESSIVE)


def _finished_by(scan: bytes, frame: _Frame) -> set[tuple[int, int]]:
    if not scan or not 1 <= scan[0] <= 4 or len(scan) != 4 + 2 * scan[0]:
        raise corrupt("JPEG", "a scan header has the wrong length")
    components = scan[1:-3:2]
    first, last, approximation = scan[-3:]
    if not frame.progressive:
        # Within a scan, place tells components apart: some cameras give all three one id.
        whole = len(components) == frame.components
        return {(component, 0) for component in (range(scan[0]) if whole else components)}
    if approximation & 15:
        return set()
    return {(component, k) for component in components for k in range(first, min(last, 63) + 1)}


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise DetectError(
            ErrorCode.TOO_LARGE, f"the JPEG has over {limit:,} {what} (max_jpeg_{what})"
        )


def _unsupported(name: str) -> DetectError:
    return DetectError(
        ErrorCode.UNSUPPORTED_IMAGE, f"this is {name}; save it as an ordinary 8-bit JPEG"
    )
