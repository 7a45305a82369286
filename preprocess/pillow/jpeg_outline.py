"""Walks a JPEG's segments as libjpeg will, so that limits are checked before it allocates."""

import re
from dataclasses import dataclass
from struct import unpack_from

from ssdserve.calls.pillow_pixels import unsupported
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits, check_pixels
from ssdserve.preprocess.jpeg.header import orientation_of
from ssdserve.preprocess.pillow.image import corrupt, truncated

_SOI, _EOI, _SOS, _DRI, _APP1, _DHP, _JPEG_LS = 0xD8, 0xD9, 0xDA, 0xDD, 0xE1, 0xDE, 0xF7
_FRAMES = {0xC0, 0xC1, 0xC2, 0xC3, 0xC9, 0xCA}
_PROGRESSIVE, _ARITHMETIC, _LOSSLESS = {0xC2, 0xCA}, {0xC9, 0xCA}, 0xC3
_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 name the colour space
_UNSUPPORTED = {
    0xCB: "a lossless arithmetic-coded JPEG",
    _JPEG_LS: "a JPEG-LS image",
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, _DHP), "a hierarchical JPEG"),
}
# Searching for this steps over junk, fill bytes, stuffed bytes and restart markers alike.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_SEARCH_BYTES = 1 << 18
_START, _END = b"\xff\xd8", b"\xff\xd9"
_EVERY_COEFFICIENT = b"\0\x3f\0"  # how the header of a sequential scan should end


@dataclass(frozen=True, slots=True)
class FrameHeader:
    width: int
    height: int
    components: int
    mcus: int  # in a scan of all the components
    progressive: bool
    arithmetic: bool
    lossless: bool


@dataclass(frozen=True, slots=True)
class Outline:
    data: bytes  # the file, less any segment that it ends in the middle of
    frame: FrameHeader
    orientation: int
    header: bytes  # up to the first scan's data, without the harmless faults that libjpeg warns of
    scans: list[int]  # where each one's entropy-coded data starts
    restart_interval: int
    all_scans: bool  # every coefficient of every component has had all its bits

    def stream(self) -> bytes:
        return b"".join((self.header, memoryview(self.data)[self.scans[0] :], _END))


def outline_of(data: bytes, limits: Limits) -> Outline:
    frame = None
    orientation = segments = restart_interval = 0
    header, scans = [_START], list[int]()
    missing_bits: dict[tuple[int, int], int] = {}  # by component and coefficient
    position, usable_bytes = data.index(_START + b"\xff") + 2, len(data)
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
        if position > len(data) - (2 if scans and data.endswith(_END) else 0):
            usable_bytes = found.start()
            break
        if not scans and marker not in _METADATA:
            header.append(data[found.start() : position])
        if marker == _SOS:
            if frame is None:
                raise corrupt("JPEG", "a scan comes before the frame header")
            scans.append(position)
            _check_count(len(scans), limits.max_jpeg_scans, "scans")
            _note_scan(data[start:position], frame, missing_bits)
            if len(scans) == 1 and not frame.progressive:
                if not frame.lossless:  # libjpeg ignores these three bytes, and phones write zeros
                    header[-1] = header[-1][:-3] + _EVERY_COEFFICIENT
                if data[start] == frame.components:
                    break  # the only scan: nothing needs the pass over its data
        elif marker == _DRI:
            restart_interval = int.from_bytes(data[start:position])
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
    finished = list(missing_bits.values()).count(0)
    return Outline(
        data[:usable_bytes],
        frame,
        orientation or 1,
        b"".join(header),
        scans,
        restart_interval,
        all_scans=finished >= frame.components * (64 if frame.progressive else 1),
    )


def scan_end(data: bytes, start: int) -> int:
    found = _next_marker(data, start)
    return found.start() if found else len(data)


def _next_marker(data: bytes, position: int) -> re.Match[bytes] | None:
    """A piece at a time: a search holds the interpreter's lock, for seconds in a file of FFs."""
    for start in range(position, len(data), _SEARCH_BYTES):
        if found := _MARKER.search(data, start, start + _SEARCH_BYTES + 1):
            return found
    return None


def _frame(marker: int, header: bytes, limits: Limits) -> FrameHeader:
    if len(header) < 8:
        raise corrupt("JPEG", "its frame header is too short")
    bits, height, width, components = unpack_from(">BHHB", header)
    if bits != 8:
        raise _unsupported(f"a {bits}-bit JPEG")
    if components not in (1, 3, 4):
        raise _unsupported(f"a JPEG with {components} colour components")
    if not width:
        raise corrupt("JPEG", "its width is 0")
    if not height:
        raise _unsupported("a JPEG whose height comes after its data (DNL)")
    check_pixels(width, height, limits)
    samplings = b"\x11" + (header[7::3] if components > 1 else b"")
    block = 1 if marker == _LOSSLESS else 8
    across = block * max(sampling >> 4 for sampling in samplings)
    down = block * max(sampling & 15 for sampling in samplings)
    mcus = -(-width // across) * -(-height // down)
    kinds = marker in _PROGRESSIVE, marker in _ARITHMETIC, marker == _LOSSLESS
    return FrameHeader(width, height, components, mcus, *kinds)


def _note_scan(scan: bytes, frame: FrameHeader, missing_bits: dict[tuple[int, int], int]) -> None:
    if not scan or not 1 <= scan[0] <= 4 or len(scan) != 4 + 2 * scan[0]:
        raise corrupt("JPEG", "a scan header has the wrong length")
    # Within a scan, place tells components apart: some cameras give all three one id.
    ids = scan[1:-3:2]
    components = ids if len(set(ids)) == len(ids) else range(len(ids))
    first, last, approximation = scan[-3:] if frame.progressive else bytes(3)
    before, after = divmod(approximation, 16)
    for component in components:
        for coefficient in range(first, min(last, 63) + 1):
            # A refinement counts only if the scan that it refines was there.
            if missing_bits.get((component, coefficient), 0) == before:
                missing_bits[component, coefficient] = after


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise DetectError(
            ErrorCode.TOO_LARGE, f"the JPEG has over {limit:,} {what} (max_jpeg_{what})"
        )


def _unsupported(name: str) -> DetectError:
    return unsupported(name, "save it as an ordinary 8-bit JPEG")
