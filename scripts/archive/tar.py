"""Walks a tar file: POSIX's ustar and pax, and GNU's. The `tarfile` module takes longer over a
header than the GPU does over the photo, and keeps every header that it has read."""

import bz2
import ctypes
import gzip
import lzma
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ssdserve.native.library import Library

if TYPE_CHECKING:  # the build loads this module, and lacks what that one imports
    from ssdserve.scripts.archive.block_file import BlockFile

View = Callable[[int, int], bytes | memoryview]  # from a start and a size

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MOST_EXTENSION_BYTES = 1 << 20
# Header types
_FILE, _LINK_OR_SPARSE, _WITHOUT_DATA = b"0\x007", b"12S", b"123456"
_PAX, _LONG_NAME, _LONG_LINK = b"xX", ord("L"), ord("K")
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_MOST_FILES, _NAME_BYTES = 128, 100
_walk = Library(
    Path(__file__).with_suffix(".c"),
    constants={"MOST_FILES": _MOST_FILES, "NAME_BYTES": _NAME_BYTES},
).function("plain_files", "piipp", brief=True)


def content_of(file: "BlockFile") -> View:
    """For a compressed file, the starts must never go back."""
    head = bytes(file.view(0, _BLOCK))
    for magic, decompress in _COMPRESSIONS.items():
        if head.startswith(magic) and head[257:262] != b"ustar":
            file.seek(0)
            return _view_of(decompress(file))
    return file.view


def members(file: "BlockFile", view: View) -> Iterator[tuple[str, int, int | None]]:
    """Each one's name, start and size in `view`. A link or a sparse file has no size.

    Raises ValueError where the file is damaged or cut short. It reads on past an end marker, as
    in archives that were joined with `cat`.
    """
    position, ended = 0, False
    extension: dict[bytes, bytes] = {}
    while len(header := bytes(view(position, _BLOCK))) == _BLOCK:
        if view == file.view and not extension and (plain := _plain_files(file, position)):
            yield from plain
            _, start, size = plain[-1]
            position, ended = start + -(-size // _BLOCK) * _BLOCK, False
            continue
        position += _BLOCK
        if ended := header == _ZEROS:
            continue
        size, kind = _checked_size(header, position - _BLOCK), header[156]
        if kind in _PAX or kind == _LONG_NAME:
            if size > _MOST_EXTENSION_BYTES:
                raise ValueError(f"the header at byte {position - _BLOCK:,} is too long")
            data = bytes(view(position, size))
            if kind == _LONG_NAME:
                extension[b"path"] = data.partition(b"\0")[0]
            elif b"path=" in data or b"size=" in data:  # most hold only times
                extension |= _pax_records(data)
        elif kind != _LONG_LINK:
            name = header[:_NAME_BYTES].partition(b"\0")[0]
            if header[345] and header[257:263] == b"ustar\0":
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            if extension:
                name = extension.get(b"GNU.sparse.name") or extension.get(b"path", name)
                size = abs(int(extension.get(b"size", size)))
                kind = ord("S") if any(b"sparse" in key for key in extension) else kind
                extension = {}
            if kind in _LINK_OR_SPARSE or (kind in _FILE and name[-1:] != b"/"):
                yield os.fsdecode(name), position, size if kind in _FILE else None
            size = 0 if kind in _WITHOUT_DATA else size
        position += -(-size // _BLOCK) * _BLOCK
    if not ended:
        raise ValueError("it is cut short" if position else "it is not a tar file")


def _plain_files(file: "BlockFile", position: int) -> list[tuple[str, int, int]]:
    """The ordinary members from `position` on, as far as their headers are at hand."""
    data = np.frombuffer(file.at_hand(position), np.uint8)
    names = ctypes.create_string_buffer(_MOST_FILES * (_NAME_BYTES + 1))
    spans = (ctypes.c_int64 * (2 * _MOST_FILES))()
    if not (count := _walk(data.ctypes.data, len(data), position, names, spans)):
        return []
    found = os.fsdecode(names.raw).split("\0", count)
    return list(zip(found, spans[: 2 * count : 2], spans[1 : 2 * count : 2], strict=False))


def _checked_size(header: bytes, position: int) -> int:
    total = sum(header[:148]) + 8 * ord(" ") + sum(header[156:])
    try:
        if total == int(header[148:156].strip(b"\0 "), 8):
            if header[124] == 0x80:
                return int.from_bytes(header[125:136])
            return abs(int(header[124:136].strip(b"\0 ") or b"0", 8))
    except ValueError:
        pass
    raise ValueError(f"it is damaged at byte {position:,}" if position else "it is not a tar file")


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH KEY=VALUE` and a newline, all of which the length counts."""
    records = {}
    while data:
        length = data.partition(b" ")[0]
        if not length.isdigit() or int(length) <= len(length):
            raise ValueError("it has a damaged pax header")
        key, _, value = data[len(length) + 1 : int(length) - 1].partition(b"=")
        records[key], data = value, data[int(length) :]
    return records


def _view_of(stream: IO[bytes]) -> View:
    def view(start: int, size: int) -> bytes:
        stream.seek(start)
        return stream.read(size)

    return view
