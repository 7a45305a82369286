"""Lists a zip file's members, by `zipfile`, and unpacks them.

`zipfile` would unpack a bzip2 or LZMA member without bound, whatever size the member declares.
"""

import bz2
import lzma
import os
import stat
import struct
import zlib
from collections.abc import Callable
from functools import partial
from typing import IO, Any
from zipfile import BadZipFile, ZipFile, ZipInfo

from ssdserve.scripts.archive.formats.members import ArchiveMember, path_of

MAGIC = b"PK\3\4"
SPLIT = "it is one part of a split zip; join the parts with `zip -s 0 NAME.zip --out WHOLE.zip`"
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # flags
_UNIX = 3
_UNICODE_NAME_FIELD = 0x7075
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # ends with the lengths of the name and the extra fields
_MOST_HEADER_BYTES = _LOCAL_HEADER.size + 2 * 0xFFFF
_OTHER_METHODS = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 98: "PPMd"}


def _lzma(data: memoryview, most: int) -> bytes:
    """Zip's header holds the settings that begin an .lzma file, and no size. The dictionary that
    it asks for can be 4 GiB, and none need be larger than the member."""
    dictionary = min(int.from_bytes(data[5:9], "little"), 1 << most.bit_length())
    as_file = b"".join([data[4:5], struct.pack("<Iq", dictionary, -1), data[9:]])
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(as_file, most)


_METHODS: dict[int, Callable[[memoryview, int], Any]] = {
    0: lambda data, _: data,
    8: lambda data, most: zlib.decompressobj(-15).decompress(data, most),
    12: lambda data, most: bz2.BZ2Decompressor().decompress(data, most),
    14: _lzma,
}


def list_members(stream: IO[bytes], head: bytes) -> list[ArchiveMember]:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - 0x10020))
    _, has_end, end_record = stream.read().rpartition(b"PK\5\6")
    try:
        with ZipFile(stream) as archive:
            entries, last = archive.infolist(), archive.start_dir
    except BadZipFile as error:
        if head.startswith(MAGIC) and not has_end:
            raise ValueError("it is cut short, or is one part of a split archive") from error
        raise
    if end_record[:2] not in (b"\0\0", b"\xff\xff"):  # this part's number
        raise ValueError(SPLIT)
    starts = sorted(entry.header_offset for entry in entries)
    ends = dict(zip(starts, [*starts[1:], last], strict=False))
    members = [_member(entry, min(ends[entry.header_offset], size)) for entry in entries]
    return list({path_of(each.name): each for each in members if each.name[-1:] != "/"}.values())


def _member(entry: ZipInfo, next_start: int) -> ArchiveMember:
    start, method, fault = entry.header_offset, entry.compress_type, ""
    end = min(next_start, start + _MOST_HEADER_BYTES + entry.compress_size)
    if entry.flag_bits & _ENCRYPTED:
        fault = "it is encrypted"
    elif method not in _METHODS:
        name = _OTHER_METHODS.get(method, f"method {method}")
        fault = f"it is compressed with {name}; extract the archive, or zip it again with Deflate"
    elif not 0 <= start < end:
        fault = "the archive is damaged"
    is_link = entry.create_system == _UNIX and stat.S_ISLNK(entry.external_attr >> 16)
    unpack = partial(_unpacked, method, entry.compress_size, entry.file_size, entry.CRC)
    size = max(entry.file_size, entry.compress_size)
    return ArchiveMember(start, end, _name(entry), size, unpack, fault, is_link)


def _name(entry: ZipInfo) -> str:
    """As Info-ZIP's `unzip -l` shows it. Many writers use UTF-8 and do not flag it."""
    if entry.flag_bits & _UTF8_NAME:
        return entry.filename
    raw, fields = entry.orig_filename.encode("cp437").partition(b"\0")[0], entry.extra
    while len(fields) >= 4:
        kind, length = struct.unpack_from("<HH", fields)
        field, fields = fields[4 : 4 + length], fields[4 + length :]
        if kind == _UNICODE_NAME_FIELD and field[1:5] == struct.pack("<I", zlib.crc32(raw)):
            raw = field[5:] or raw
            break
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("utf-8" if entry.create_system == _UNIX else "cp437", "surrogateescape")


def _unpacked(method: int, packed: int, size: int, checksum: int, data: memoryview) -> Any:
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(data)
    if magic != MAGIC:
        raise ValueError("its header is damaged")
    start = _LOCAL_HEADER.size + name_bytes + extra_bytes
    content = _METHODS[method](data[start : start + packed], size) if size else b""
    if len(content) != size or zlib.crc32(content) != checksum:
        raise ValueError("it is damaged: its size or its checksum is wrong")
    return content
