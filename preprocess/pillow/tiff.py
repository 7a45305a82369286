"""Opens a TIFF. One can ask for far more memory and time than its pixels need, and many valid
ones have a form that Pillow does not read, so checks come before and after."""

from io import BytesIO
from struct import calcsize, iter_unpack, unpack_from

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2, TiffImageFile

from ssdserve.calls.pillow_pixels import check_not_raw, check_tiff, unsupported
from ssdserve.errors import DetectError, ErrorCode

_MOST_NUMBERS = 1 << 19  # in one directory's tags; Pillow makes an object of each
_TEXT_AND_BYTES = (1, 2, 7)  # tag types that stay one object however long
_LARGEST_USUAL_TILE = 2048 * 2048
_SAMPLE_FORMATS = {2: " signed", 3: " floating-point"}


def open_tiff(file: BytesIO) -> TiffImageFile:
    _check_directory(file.getvalue())
    try:
        image = TiffImageFile(file)
    except SyntaxError as error:
        _name_form(file, str(error))
        raise
    check_tiff(image)
    _check_tiles(image)
    return image


def _name_form(file: BytesIO, complaint: str) -> None:
    """Raises if Pillow's complaint is about a valid file."""
    file.seek(0)
    start = file.read(16)
    tags = ImageFileDirectory_v2(start if b"+" in start[2:4] else start[:8])
    file.seek(tags.next)
    tags.load(file)
    check_not_raw(tags)
    if (compression := tags.get(Tag.Compression, 1)) not in COMPRESSION_INFO:
        raise unsupported(f"a TIFF with compression {compression}", "save it with LZW or Deflate")
    if complaint in ("unknown pixel mode", "Invalid value for samples per pixel"):
        bands, bits = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (1,))[0]
        kind = _SAMPLE_FORMATS.get(tags.get(Tag.SampleFormat, (1,))[0], "")
        form = f"a {bands}-band TIFF of {bits}-bit{kind} samples"
        raise unsupported(form, "save it as 8-bit RGB or grey")


def _check_directory(data: bytes) -> None:
    """Of the first page. What is damaged is left for Pillow to name."""
    order = "<" if data.startswith(b"II") else ">"
    big = b"+" in data[2:4]
    pointer, counter, entry = ("8xQ", "Q", "HHQ8x") if big else ("4xI", "H", "HHI4x")
    (start,) = unpack_from(order + pointer, data)
    if start + calcsize(counter) > len(data):
        return
    (count,) = unpack_from(order + counter, data, start)
    size, start = calcsize(order + entry), start + calcsize(counter)
    count = min(count, (len(data) - start) // size)
    entries = iter_unpack(order + entry, data[start : start + size * min(count, 1 << 16)])
    numbers = sum(n for _, kind, n in entries if kind not in _TEXT_AND_BYTES and n < len(data))
    if count >> 16 or numbers > _MOST_NUMBERS:
        raise DetectError(ErrorCode.TOO_LARGE, "the TIFF has too many strips, tiles or tags")


def _check_tiles(image: TiffImageFile) -> None:
    """A tile is decoded whole, however little of it is picture."""
    width, height = (image.tag_v2.get(tag, 0) for tag in (Tag.TileWidth, Tag.TileLength))
    if int(width) * int(height) > max(_LARGEST_USUAL_TILE, 2 * image.width * image.height):
        message = f"the TIFF's tiles are {width}×{height}, far larger than its picture"
        raise DetectError(ErrorCode.TOO_LARGE, message)
