"""Turns what a caller has in hand into what is sent. Nothing is ever recompressed."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from ssdserve.errors import DetectError, ErrorCode, invalid
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import Options
from ssdserve.results import Result

if TYPE_CHECKING:
    import numpy as np
    import PIL.Image

Source: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | RawPixels | Image[Any]"
    " | IO[bytes] | np.ndarray | PIL.Image.Image"
)
Sources: TypeAlias = "Source | Iterable[Source]"

_BYTES = (bytes, bytearray, memoryview)


def each_source(images: Sources) -> Iterator[Source]:
    """One image passed in place of a list counts as a list of one."""
    value: Any = images
    if _is_array(value):
        single = value.ndim != 4 and value.dtype.kind not in "OUS"  # else a stack, or names
    elif _is_tensor(value):
        single = len(getattr(value, "shape", ())) != 4
    else:
        single = isinstance(value, (str, *_BYTES)) or _is_file(value)
        single = single or not isinstance(value, Iterable)
    return iter([value] if single else value)


def to_image(source: Source, index: int, max_bytes: int | None = None) -> Image | Result:
    """The image to send, or the failed result of one that cannot be read or is over `max_bytes`.

    Its id is the one given, else a path as spelt, else `index`.
    """
    if type(source) is bytes and (max_bytes is None or len(source) <= max_bytes):
        return Image(source, str(index))
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else str(index)
    try:
        if isinstance(source, Image):
            name = str(source.id) or name
            if not isinstance(source.options, Options | None):
                raise invalid("an Image's options must be an ssdserve.Options")
            if source.options is not None:
                source.options.checked()
            return replace(source, content=_content(source.content, max_bytes), id=name)
        return Image(_content(source, max_bytes), name)
    except DetectError as error:
        return Result(name, error=error)


def size_of(content: bytes | memoryview | RawPixels) -> int:
    return len(content.data if isinstance(content, RawPixels) else content)


def _content(source: Any, max_bytes: int | None) -> bytes | RawPixels:
    content: bytes | RawPixels
    if isinstance(source, _BYTES):
        content = bytes(source)
    elif isinstance(source, str | os.PathLike):
        content = _read(Path(os.fsdecode(source)), max_bytes)
    elif _is_file(source):
        content = _read_open(source, max_bytes)
    elif isinstance(source, RawPixels):
        content = _checked(source)
    elif _is_array(source):
        content = _from_array(source)
    elif _is_tensor(source):
        content = _from_array(_on_host(source))
    elif (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        content = _from_pillow(source, max_bytes)
    else:
        raise invalid(
            f"a {type(source).__name__} is not an image; pass a path, a file's bytes, "
            "a binary file, a Pillow image, a NumPy array or RawPixels"
        )
    _check_size(size_of(content), max_bytes)
    return content


def _is_array(value: Any) -> bool:
    # Whoever holds an array has imported NumPy; everyone else is spared its start-up time.
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _is_tensor(value: Any) -> bool:
    """Another library's array, such as PyTorch's or CuPy's."""
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _on_host(tensor: Any) -> "np.ndarray":
    import numpy as np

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
    data = bytearray()
    try:
        # An unbuffered pipe gives what it has, which may be less than all.
        while (max_bytes is None or len(data) <= max_bytes) and (part := file.read(1 << 20)):
            data += part
    except (OSError, ValueError) as error:
        raise DetectError(ErrorCode.UNREADABLE_FILE, f"cannot read the file: {error}") from error
    return bytes(data)


def _read(path: Path, max_bytes: int | None) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            _check_size(size, max_bytes)
            # A pipe or a device has no size, and may have no end.
            return file.read(-1 if size or max_bytes is None else max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DetectError(
            ErrorCode.UNREADABLE_FILE, f"cannot read {str(path)[:300]!r}: {cause}"
        ) from error


def _check_size(size: int, max_bytes: int | None) -> None:
    if max_bytes is not None and size > max_bytes:
        raise DetectError(
            ErrorCode.TOO_LARGE, f"the image is larger than the limit of {max_bytes:,} bytes"
        )


def _checked(raw: RawPixels) -> RawPixels:
    """Only what a message could not carry is refused here; the server checks the rest."""
    if raw.format not in ("rgb", "bgr", "grey", "nv12"):
        raise invalid(f"pixel format {raw.format!r} is not one of rgb, bgr, grey, nv12")
    try:
        data = raw.data if isinstance(raw.data, bytes) else memoryview(raw.data).tobytes()
        sides = range(1, 1 << 32)
        width, height = raw.width.__index__(), raw.height.__index__()
    except (TypeError, AttributeError) as error:
        raise invalid("RawPixels takes bytes or an array, and a whole width and height") from error
    if width not in sides or height not in sides:
        raise invalid(f"{width} × {height} is not the size of an image")
    return RawPixels(data, width, height, raw.format)


def _from_array(array: Any) -> bytes | RawPixels:
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.dtype != "uint8" or array.ndim not in (1, 2, 3) or channels not in (1, 3, 4):
        raise invalid(
            f"an array of {array.dtype} shaped {array.shape} is not an image; pass uint8 shaped "
            "(height, width) or (height, width, 3) in RGB order"
        )
    if array.ndim == 1:  # a file's bytes, as from cv2.imencode or np.fromfile
        return bytes(array.tobytes())
    height, width = array.shape[:2]
    if channels == 1:
        return _checked(RawPixels(array.tobytes(), width, height, "grey"))
    if channels == 4:
        array = _over_white(array)
    return _checked(RawPixels(array.tobytes(), width, height, "rgb"))


def _over_white(array: Any) -> Any:
    colour, alpha = array[..., :3], array[..., 3:]
    if not alpha.any() or alpha.min() == 255:  # a fourth channel of zeros is padding
        return colour
    return ~((~colour * alpha.astype("uint16") + 127) // 255).astype("uint8")


def _from_pillow(picture: Any, max_bytes: int | None) -> bytes | RawPixels:
    from ssdserve.calls.pillow_pixels import upright_pixels

    try:
        if _is_untouched(picture):  # so the server can tell if it is damaged, which Pillow cannot
            picture.fp.seek(0)
            return _read_open(picture.fp, max_bytes)
        pixels = upright_pixels(picture)
    except (OSError, ValueError, SyntaxError) as error:
        raise DetectError(
            ErrorCode.CORRUPT_IMAGE, f"Pillow cannot give this image's pixels: {error}"
        ) from error
    return _from_array(
        pixels[..., 0] if picture.mode[0] in "1IF" or picture.mode == "L" else pixels
    )


def _is_untouched(picture: Any) -> bool:
    """A JPEG or PNG that was opened, and not yet loaded, drafted, turned or moved on a frame."""
    return (
        picture.format in ("JPEG", "MPO", "PNG")
        and bool(picture.tile and picture.fp)
        and not picture.decoderconfig
        and picture.tell() == 0
        and picture._exif is None
    )
