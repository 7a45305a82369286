"""Every format but JPEG, each through its one Pillow plugin. No other plugin is ever tried."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from struct import unpack_from

from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Image import DecompressionBombError
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import STRIPBYTECOUNTS, STRIPOFFSETS, TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from ssdserve.calls.pillow_pixels import rgb_pixels, unsupported
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits, check_pixels, check_sides
from ssdserve.preprocess.jpeg.header import orientation_of
from ssdserve.preprocess.pillow.image import HostImage, corrupt, truncated
from ssdserve.preprocess.pillow.plain import PNG_BITS_AT, bare_webp_pixels, plain_pixels
from ssdserve.preprocess.pillow.sniff import Format
from ssdserve.preprocess.pillow.tiff import open_tiff

_MAX_PNG_CHUNKS = 1 << 18  # a 100 MiB file in libpng's 8 kB chunks has 12,800
_PNG_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_AVIF_EXIF_ITEM = re.compile(rb"(?<=infe\x02.{7})Exif", re.DOTALL)
_AVIF_INDEX_BYTES = 1 << 16  # the list of items is at the start
_TURNED_BY_PLUGIN = (Format.TIFF, Format.HEIC)
_DECODED_BY_ROW = (Format.PNG, Format.GIF, Format.BMP, Format.TIFF)


def size_of(data: bytes, kind: Format, limits: Limits) -> tuple[int, int]:
    with _verdict(data, kind):
        return _open(data, kind, limits).size


def decode_format(data: bytes, kind: Format, limits: Limits, allow_partial: bool) -> HostImage:
    with _verdict(data, kind):
        if kind is Format.WEBP:
            check_pixels(*_webp_canvas(data), limits)
            if (pixels := bare_webp_pixels(data)) is not None:
                return HostImage(pixels, 1, False)
        image = _open(data, kind, limits)
        exif = b"" if kind in _TURNED_BY_PLUGIN else image.info.get("exif") or b""
        orientation = orientation_of(exif.removeprefix(b"Exif\0\0"))
        if (pixels := plain_pixels(image, data, kind)) is not None:
            return HostImage(pixels, orientation, False)
        partial = _load(image, len(data), kind, allow_partial)
        pixels = rgb_pixels(image, bits=data[PNG_BITS_AT] if kind is Format.PNG else 8)
        return HostImage(pixels, orientation, partial)


def _open(data: bytes, kind: Format, limits: Limits) -> ImageFile:
    # These two plugins allocate a canvas on opening.
    if kind is Format.WEBP:
        check_pixels(*_webp_canvas(data), limits)
    elif kind is Format.GIF:
        width, height = unpack_from("<HH", data, 6)
        check_pixels(width, height, limits)
    image = _PLUGINS[kind](BytesIO(data))
    check_pixels(*image.size, limits)
    check_sides(*image.size)
    return image


def _load(image: ImageFile, size: int, kind: Format, allow_partial: bool) -> bool:
    """Decodes the first frame, and says whether only a part of it was there."""
    try:
        image.load()
    except (OSError, ValueError) as error:
        if kind not in _DECODED_BY_ROW:
            raise
        if isinstance(image, TiffImageFile) and image.use_load_libtiff:
            tags = image.tag_v2
            strips = zip(tags.get(STRIPOFFSETS, ()), tags.get(STRIPBYTECOUNTS, ()), strict=False)
            if any(start + length > size for start, length in strips):
                raise truncated(kind, usable=False) from error
        if not _says_truncated(error):
            raise
        if not allow_partial:
            raise truncated(kind, usable=True) from error
        image.tile = []  # keep the rows decoded so far; the rest are blank
        if kind is Format.TIFF:
            image.load_end()  # turns it upright
        return True
    return False


@contextmanager
def _verdict(data: bytes, kind: Format) -> Iterator[None]:
    try:
        yield
    except (DetectError, MemoryError):
        raise
    except DecompressionBombError as error:
        raise DetectError(ErrorCode.TOO_LARGE, f"the {kind} is too large: {error}") from error
    except Exception as error:  # plugins raise every type there is on damaged files
        if _says_truncated(error) or _declared_bytes(data, kind) > len(data):
            raise truncated(kind, usable=False) from error
        raise corrupt(kind, str(error).strip()[:200]) from error


def _says_truncated(error: Exception) -> bool:
    message = str(error).lower()
    return "truncated" in message or "not enough image data" in message


def _declared_bytes(data: bytes, kind: Format) -> int:
    """The least length that the container's own header promises."""
    if kind is Format.WEBP:
        return 8 + int.from_bytes(data[4:8], "little")
    if kind is Format.BMP:
        return int.from_bytes(data[2:6], "little")
    if kind is Format.GIF:
        return len(data) + (not data.endswith(b"\0;"))
    if kind is Format.TIFF:
        order = "little" if data.startswith(b"II") else "big"
        directory = int.from_bytes(data[4:8], order)  # type: ignore[arg-type]
        entries = int.from_bytes(data[directory : directory + 2], order)  # type: ignore[arg-type]
        return directory + 6 + 12 * entries
    end = 0
    if kind in (Format.AVIF, Format.HEIC):
        for _ in range(16):  # top-level boxes; real files have three or four
            length = int.from_bytes(data[end : end + 4])
            end += int.from_bytes(data[end + 8 : end + 16]) if length == 1 else length
    return end


def _webp_canvas(data: bytes) -> tuple[int, int]:
    chunk = data[12:16]
    if chunk == b"VP8X":
        return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
    if chunk == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    width, height = unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF


def _open_png(file: BytesIO) -> ImageFile:
    """Pillow gets the picture's chunks alone, since it refuses large or damaged metadata."""
    data = memoryview(file.getvalue())
    kept, exif, position, has_pixels = [data[:8]], b"", 8, False
    for _ in range(_MAX_PNG_CHUNKS):
        if position + 8 > len(data):
            break
        length, name = unpack_from(">I4s", data, position)
        if name == b"IEND":
            break
        if name == b"CgBI":
            raise unsupported("an Apple CgBI PNG, from an iOS app", "save it as an ordinary PNG")
        if name in (b"IHDR", b"PLTE", b"tRNS", b"IDAT"):
            kept.append(data[position : position + length + 12])
            has_pixels |= name == b"IDAT"
        elif name == b"eXIf":
            exif = bytes(data[position + 8 : position + 8 + length])
        position += length + 12
    else:
        raise DetectError(ErrorCode.TOO_LARGE, f"the PNG has over {_MAX_PNG_CHUNKS:,} chunks")
    if not has_pixels and data[-len(_PNG_END) :] != _PNG_END:
        raise truncated(Format.PNG, usable=False)
    image = PngImageFile(BytesIO(b"".join(kept)))
    image.info["exif"] = exif
    return image


def _open_avif(file: BytesIO) -> ImageFile:
    """With its EXIF hidden, which libavif refuses if broken. The container has the orientation."""
    if item := _AVIF_EXIF_ITEM.search(file.getvalue(), 0, _AVIF_INDEX_BYTES):
        file.seek(item.start())
        file.write(b"skip")
        file.seek(0)
    return AvifImageFile(file)


def _open_heic(file: BytesIO) -> ImageFile:
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise DetectError(
            ErrorCode.UNSUPPORTED_IMAGE,
            'this is a HEIC image; the server reads those after `pip install ".[heic]"`',
        ) from error
    return HeifImageFile(file)


_PLUGINS: dict[Format, Callable[[BytesIO], ImageFile]] = {
    Format.PNG: _open_png,
    Format.WEBP: WebPImageFile,
    Format.GIF: GifImageFile,
    Format.BMP: BmpImageFile,
    Format.TIFF: open_tiff,
    Format.AVIF: _open_avif,
    Format.HEIC: _open_heic,
}
