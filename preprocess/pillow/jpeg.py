"""JPEG through libjpeg-turbo, with its verdict on data that is missing.

libjpeg fills in for lost data and only warns, and Pillow drops its warnings. So a file goes to
simplejpeg, which reports the first. Where that leaves the matter open, or simplejpeg does not take
the file, Pillow's codec decodes it twice, once with noise wherever data should have ended.

That codec is called directly, not through `Image.open`: that parses metadata which may be broken,
and can finish a truncated file only by a switch that is shared by every thread in the process.
"""

import random
import re

import numpy as np
import simplejpeg
from PIL import Image
from xxhash import xxh3_128_digest

from ssdserve.calls.pillow_pixels import rgb_pixels
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.image import HostImage, corrupt, truncated
from ssdserve.preprocess.pillow.jpeg_outline import FrameHeader, Outline, outline_of, scan_end

# Pillow's mode, and how it reads libjpeg's samples, by the number of components.
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}
_ENDS_EARLY = re.compile("premature end of data|marker 0xd9 instead of RST")
_DAMAGED = re.compile("bad (Huffman|arithmetic) code|instead of RST")
_PADDED = "extraneous bytes before marker 0xd9"
_RESTARTS = [bytes((0xFF, 0xD0 + number)) for number in range(8)]
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"\xfe")
_SHORT_NOISE = b"\0" + _NOISE[:15]  # after a fill byte, anything but 0 would make a marker


def decode_jpeg(data: bytes, limits: Limits, allow_partial: bool) -> HostImage:
    outline = outline_of(data, limits)
    stream = outline.stream()
    pixels, warning = _decode_strictly(stream, outline) if outline.all_scans else (None, "")
    loss = None
    if not outline.all_scans or _ENDS_EARLY.search(warning):
        loss = truncated("JPEG", usable=True)
    elif _DAMAGED.search(warning):
        loss = _damaged()
    if pixels is None and (loss is None or allow_partial):
        pixels = _decode(stream, outline.frame)
        loss = loss or _loss_by_noise(outline, pixels)
    if loss is not None and not allow_partial:
        raise loss
    assert pixels is not None
    return HostImage(pixels, outline.orientation, partial=loss is not None)


def _damaged() -> DetectError:
    return DetectError(
        ErrorCode.CORRUPT_IMAGE,
        "the JPEG is corrupt: part of its data is lost or damaged; "
        "allow_partial detects in what there is",
    )


def _decode_strictly(stream: bytes, outline: Outline) -> tuple[np.ndarray | None, str]:
    """The pixels of a file that is surely whole, or else libjpeg's first complaint."""
    frame = outline.frame
    cmyk = frame.components == 4
    pixels = np.empty((frame.height, frame.width, 4 if cmyk else 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(stream, "CMYK" if cmyk else "RGB", buffer=pixels, strict=True)
    except ValueError as error:
        # Cameras pad their frames. That warning is the last, unless a restart marker was due.
        if _PADDED not in str(error) or not _has_every_restart(outline):
            return None, str(error)
    if cmyk:
        size = frame.width, frame.height
        pixels = rgb_pixels(Image.frombytes("CMYK", size, pixels.data, "raw", "CMYK;I"))
    return pixels, ""


def _has_every_restart(outline: Outline) -> bool:
    if not outline.restart_interval:
        return True
    start, *others = outline.scans
    found = _restart_numbers(outline.data[start : scan_end(outline.data, start)])
    return not others and len(found) >= (outline.frame.mcus - 1) // outline.restart_interval


def _decode(stream: bytes, frame: FrameHeader) -> np.ndarray:
    mode, stored_mode = _MODES[frame.components]
    image = Image.new(mode, (frame.width, frame.height), None)
    try:
        image.frombytes(stream, "jpeg", stored_mode, "")
    except ValueError as error:
        if "not enough" in str(error):
            raise truncated("JPEG", usable=False) from error
        raise corrupt("JPEG", "libjpeg cannot decode its tables or scans") from error
    return rgb_pixels(image)


def _loss_by_noise(outline: Outline, pixels: np.ndarray) -> DetectError | None:
    """If a scan or restart interval is whole, libjpeg never uses what follows it."""
    data, frame = outline.data, outline.frame
    if frame.arithmetic:  # whole data may end early: its trailing zeros are left out
        return None
    parts, position = [outline.header], outline.scans[0]
    for start in outline.scans:
        end = scan_end(data, start)
        scan = data[start:end].rstrip(b"\xff")
        numbers = _restart_numbers(scan[:-2])  # one at the very end separates nothing
        blocks = (frame.width // 8 + 4) * (frame.height // 8 + 4)
        if len(numbers) > blocks or np.any(numbers != np.arange(len(numbers)) % 8):
            return _damaged()
        for marker in _RESTARTS:
            scan = scan.replace(marker, _SHORT_NOISE + marker)
        # A scan that is cut between two intervals reads on only after the marker that is due.
        parts += [data[position:start], scan, _NOISE, _RESTARTS[len(numbers) % 8], _NOISE]
        position = end
    noisy = _decode(b"".join([*parts, b"\xff\xd9"]), frame)
    whole = xxh3_128_digest(noisy.data) == xxh3_128_digest(pixels.data)
    return None if whole else truncated("JPEG", usable=True)


def _restart_numbers(scan: bytes) -> np.ndarray:
    values = np.frombuffer(scan, np.uint8)
    after_ff = values[1:][values[:-1] == 0xFF]
    return after_ff[after_ff >> 3 == 0xD0 >> 3] & 7
