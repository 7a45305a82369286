"""A TIFF can ask for far more memory and time than its pixels need. These checks come first."""

from struct import calcsize, iter_unpack, unpack_from

from PIL.TiffImagePlugin import TILELENGTH, TILEWIDTH, TiffImageFile

from ssdserve.errors import DetectError, ErrorCode

_MOST_NUMBERS = 1 << 19  # in one directory's tags; Pillow makes an object of each
_TEXT_AND_BYTES = (1, 2, 7)  # tag types that stay one object however long
_LARGEST_USUAL_TILE = 2048 * 2048


def check_directory(data: bytes) -> None:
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


def check_tiles(image: TiffImageFile) -> None:
    """A tile is decoded whole, however little of it is picture."""
    width, height = (image.tag_v2.get(tag, 0) for tag in (TILEWIDTH, TILELENGTH))
    if int(width) * int(height) > max(_LARGEST_USUAL_TILE, 2 * image.width * image.height):
        message = f"the TIFF's tiles are {width}×{height}, far larger than its picture"
        raise DetectError(ErrorCode.TOO_LARGE, message)
