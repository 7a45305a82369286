"""Turns what a caller has in hand into what is sent. Nothing is ever recompressed."""

import os
import sys
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ssdserve.errors import DetectError, ErrorCode, invalid
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import Options

if TYPE_CHECKING:
    import PIL.Image

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | RawPixels | Image[Any]"
    " | IO[bytes] | np.ndarray | PIL.Image.Image"
)
Sources: TypeAlias = "Source | Iterable[Source]"

_BYTES = (bytes, bytearray, memoryview)


def each_source(images: Sources) -> tuple[Iterable[Source], bool]:
    """The sources, and whether they are lasting: that is, stay as they are until they are
    answered. An iterator may reuse its buffer. One image counts as a list of one."""
    value: Any = images
    if isinstance(value, list | tuple):
        return value, True
    if isinstance(value, np.ndarray):
        return [value] if value.ndim != 4 and value.dtype.kind not in "OUS" else value, True
    if _is_tensor(value):
        return value if len(getattr(value, "shape", ())) == 4 else [value], True
    if isinstance(value, (str, *_BYTES)) or _is_file(value) or not isinstance(value, Iterable):
        return [value], True
    return value, False


def unwrap(source: Source, index: int) -> tuple[Any, str, Options | None]:
    """What a source holds, its id and its own options. Bad options give their error to hold.

    The id is the one given, else a path as spelt, else `index`.
    """
    if not isinstance(source, Image):
        return source, path_of(source) or str(index), None
    id = str(source.id) or str(index)
    try:
        if not isinstance(source.options, Options | None):
            raise invalid("an Image's options must be an ssdserve.Options")
        return source.content, id, source.options and source.options.checked()
    except DetectError as error:
        return error, id, None


def path_of(source: object) -> str | None:
    if type(source) is str:
        return source
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else None


def content_of(
    source: Any, max_bytes: int | None = None, lasting: bool = False
) -> bytes | memoryview | RawPixels:
    """A file's bytes, or pixels. They are a copy, unless the source is `lasting` or constant."""
    content: bytes | memoryview | RawPixels
    if isinstance(source, _BYTES):
        content = _flat(source, lasting)
    elif (path := path_of(source)) is not None:
        content = _read(path, max_bytes)
    elif isinstance(source, RawPixels):
        content = _checked(source, lasting)
    elif isinstance(source, np.ndarray):
        content = _from_array(source, lasting)
    elif _is_file(source):
        content = _read_open(source, max_bytes)
    elif _is_tensor(source):
        content = _from_array(_on_host(source), lasting)
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        content = _from_pillow(source, max_bytes)
    else:
        raise invalid(
            f"a {type(source).__name__} is not an image; pass a path, a file's bytes, "
            "a binary file, a Pillow image, a NumPy array or RawPixels"
        )
    _check_size(size_of(content), max_bytes)
    return content


def size_of(content: object) -> int:
    """The bytes that a content holds in this process's memory."""
    if isinstance(content, RawPixels):
        return len(content.data)
    return len(content) if isinstance(content, bytes | memoryview) else 0


def _flat(buffer: Any, lasting: bool) -> bytes | memoryview:
    """Any buffer's bytes, end to end."""
    if type(buffer) is bytes:
        return buffer
    view = memoryview(buffer)
    if not view.nbytes:
        return b""
    if view.c_contiguous and (lasting or type(view.obj) is bytes):
        return view.cast("B")
    return np.array(view, order="C").data.cast("B")  # NumPy copies with the GIL released


def _is_tensor(value: Any) -> bool:
    """Another library's array, such as PyTorch's or CuPy's."""
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _on_host(tensor: Any) -> np.ndarray:
    try:
        return np.from_dlpack(tensor)
    except Exception as error:  # each library refuses in its own way
        raise invalid(
            f"cannot read this {type(tensor).__name__} ({error}); only a Detector takes an array "
            "that is on a GPU"
        ) from error


def _is_file(value: Any) -> bool:
    return hasattr(value, "readinto")  # binary files of every kind, and no video capture


def _read_open(file: IO[bytes], max_bytes: int | None) -> bytes:
    """From where it stands. It stays open."""
    parts, size = [], 0
    try:
        # An unbuffered pipe gives what it has, which may be less than all.
        while (max_bytes is None or size <= max_bytes) and (part := file.read(1 << 20)):
            parts.append(part)
            size += len(part)
    except (OSError, ValueError) as error:
        raise DetectError(ErrorCode.UNREADABLE_FILE, f"cannot read the file: {error}") from error
    return b"".join(parts)


def _read(path: str, max_bytes: int | None) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123, as a Path costs as much
            size = os.fstat(file.fileno()).st_size
            _check_size(size, max_bytes)
            # A pipe or a device has no size, and may have no end.
            return file.readall() if size else _read_open(file, max_bytes)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DetectError(
            ErrorCode.UNREADABLE_FILE, f"cannot read {path[:300]!r}: {cause}"
        ) from error


def _check_size(size: int, max_bytes: int | None) -> None:
    if max_bytes is not None and size > max_bytes:
        raise DetectError(
            ErrorCode.TOO_LARGE, f"the image is larger than the limit of {max_bytes:,} bytes"
        )


def _checked(raw: RawPixels, lasting: bool) -> RawPixels:
    """Only what a message could not carry is refused here; the server checks the rest."""
    if raw.format not in ("rgb", "bgr", "grey", "nv12"):
        raise invalid(f"pixel format {raw.format!r} is not one of rgb, bgr, grey, nv12")
    try:
        data = _flat(raw.data, lasting)
        sides = range(1, 1 << 32)
        width, height = raw.width.__index__(), raw.height.__index__()
    except (TypeError, AttributeError) as error:
        raise invalid("RawPixels takes bytes or an array, and a whole width and height") from error
    if width not in sides or height not in sides:
        raise invalid(f"{width} × {height} is not the size of an image")
    return RawPixels(data, width, height, raw.format)


def _from_array(array: Any, lasting: bool) -> bytes | memoryview | RawPixels:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != "uint8" or array.ndim not in (1, 2, 3) or channels not in (1, 3, 4):
        raise invalid(
            f"an array of {array.dtype} shaped {array.shape} is not an image; pass uint8 shaped "
            "(height, width) or (height, width, 3) in RGB order"
        )
    if array.ndim == 1:  # a file's bytes, as from cv2.imencode or np.fromfile
        return _flat(array, lasting)
    height, width = array.shape[:2]
    if channels == 1:
        return _checked(RawPixels(array, width, height, "grey"), lasting)
    if channels == 4:
        array = _over_white(array)
    if array.strides[2] < 0:  # `frame[..., ::-1]`, the usual way from OpenCV's order to RGB
        return _checked(RawPixels(array[..., ::-1], width, height, "bgr"), lasting)
    return _checked(RawPixels(array, width, height, "rgb"), lasting)


def _over_white(array: Any) -> Any:
    colour, alpha = array[..., :3], array[..., 3:]
    if not alpha.any() or alpha.min() == 255:  # a fourth channel of zeros is padding
        return colour
    return ~((~colour * alpha.astype("uint16") + 127) // 255).astype("uint8")


def _from_pillow(picture: Any, max_bytes: int | None) -> bytes | memoryview | RawPixels:
    from ssdserve.calls.pillow_pixels import naming_damage, upright_pixels

    with naming_damage():
        if _is_untouched(picture):  # so the server can tell if it is damaged, which Pillow cannot
            picture.fp.seek(0)
            return _read_open(picture.fp, max_bytes)
        pixels = upright_pixels(picture)
    grey = picture.mode[0] in "1IF" or picture.mode == "L"
    return _from_array(pixels[..., 0] if grey else pixels, lasting=True)


def _is_untouched(picture: Any) -> bool:
    """A JPEG or PNG that was opened, and not yet loaded, drafted, turned or moved on a frame."""
    return (
        picture.format in ("JPEG", "MPO", "PNG")
        and bool(picture.tile and picture.fp)
        and not picture.decoderconfig
        and picture.tell() == 0
        and picture._exif is None
    )
