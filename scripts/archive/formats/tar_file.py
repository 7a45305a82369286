"""Lists a tar file's members, by `tarfile`. A process that does only that imports little."""

import bz2
import gzip
import lzma
import os
import pickle
import subprocess
import sys
import tarfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any, Self

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.scripts.archive.formats.members import ArchiveMember, path_of

CUT_SHORT = "it is cut short"
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_EXTENSIONS = b"xXgLK"  # the header types whose data `tarfile` reads whole
_MOST_EXTENSION_BYTES = 1 << 20
_LISTER = f"from {__name__} import list_standard_input; list_standard_input()"

# The members before any damage, and the damage.
Contents = tuple[list[ArchiveMember], Exception | None]


def decompressor(head: bytes) -> Callable[[IO[bytes]], IO[bytes]] | None:
    """From the file's first block."""
    known = (open for magic, open in _COMPRESSIONS.items() if head.startswith(magic))
    return None if has_header(head) else next(known, None)


def has_header(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def list_in_child(file: IO[bytes]) -> Contents:
    """`tarfile` holds the GIL for longer over a header than all else does over the photo."""
    command = sys.executable, "-P", "-c", _LISTER
    child = subprocess.run(command, stdin=file, capture_output=True, check=False)
    file.seek(0, os.SEEK_END)  # or its buffer would not know that the child has moved it
    if child.returncode:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = said or f"status {child.returncode}"
        raise DetectError(ErrorCode.UNAVAILABLE, f"the process that lists it failed: {cause}")
    return pickle.loads(child.stdout)


def list_standard_input() -> None:
    sys.stdin.buffer.seek(0)
    pickle.dump(list_members(sys.stdin.buffer), sys.stdout.buffer)


def list_members(stream: IO[bytes]) -> Contents:
    """It reads on past an end marker, as in archives that were joined with `cat`."""
    decompress = decompressor(stream.read(tarfile.BLOCKSIZE))
    stream.seek(0)
    members: dict[str, ArchiveMember] = {}
    archive, damage = None, None
    try:
        archive = _Tar(fileobj=decompress(stream) if decompress else stream, ignore_zeros=True)
        while header := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if member := _member(header, members):
                members[path_of(header.name)] = member
        if not archive.at_end_marker:
            raise ValueError(CUT_SHORT)
    except Exception as error:  # a damaged header makes `tarfile` raise errors of many types
        cut = isinstance(error, EOFError) or str(error) == "unexpected end of data"
        damage = ValueError(CUT_SHORT) if cut else error
    whole = archive.whole_bytes if archive else 0
    return [
        each if each.end <= whole else each._replace(fault="the archive is cut short or damaged")
        for each in members.values()
    ], damage


def _member(header: tarfile.TarInfo, earlier: dict[str, ArchiveMember]) -> ArchiveMember | None:
    name, start, size = header.name, header.offset_data, header.size
    if header.issparse():
        pieces: Any = header.sparse
        end = start + sum(abs(length) for _, length in pieces)
        return ArchiveMember(start, end, name, size, partial(_with_holes, pieces, size))
    if header.isreg():
        return ArchiveMember(start, start + size, name, size)
    if header.islnk() and (target := earlier.get(path_of(header.linkname))):
        return target._replace(name=name)
    return ArchiveMember(0, 0, name, 0, is_link=True) if header.islnk() or header.issym() else None


def _with_holes(pieces: Sequence[tuple[int, int]], size: int, data: memoryview) -> bytes:
    whole = memoryview(bytearray(size))
    for offset, length in pieces:
        whole[offset : offset + length], data = data[:length], data[length:]
    return bytes(whole)


class _Header(tarfile.TarInfo):
    """`tarfile` takes a damaged header, or the lack of one, for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        archive.whole_bytes = start = archive.offset
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            kind = type(error).__name__
            archive.at_end_marker |= kind == "EOFHeaderError"
            if not start and kind != "EOFHeaderError":
                raise ValueError("it is not a tar file") from None
            if kind == "InvalidHeaderError":
                raise ValueError(f"it is damaged at byte {start:,}") from None
            raise
        archive.at_end_marker = False
        if header.size < 0 or archive.offset <= start:
            raise ValueError(f"it is damaged at byte {start:,}")
        return header

    def _proc_member(self, archive: Any) -> Any:
        if self.type in _EXTENSIONS and not 0 <= self.size <= _MOST_EXTENSION_BYTES:
            raise ValueError(f"the header at byte {self.offset:,} is too long")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Tar(tarfile.TarFile):
    tarinfo = _Header
    at_end_marker = False
    whole_bytes = 0  # so many are known to be there
