"""The orientation tag of an EXIF block."""

from struct import Struct, error

_ORIENTATION = 0x0112
_ENTRY_BYTES = 12
# By byte order: a 16-bit and a 32-bit number, and the tag and type that start an entry.
_READERS = {
    mark: (Struct(order + "H"), Struct(order + "I"), Struct(order + "HH"))
    for mark, order in ((b"II", "<"), (b"MM", ">"))
}
_BYTE, _SHORT, _LONG, _SIGNED_SHORT, _SIGNED_LONG = 1, 3, 4, 8, 9


def orientation_of(tiff: bytes) -> int:
    """1 to 8, from a TIFF header and what follows it. Missing or broken EXIF means 1, upright.

    Only the first directory counts: the next one describes the thumbnail.
    """
    readers = _READERS.get(bytes(tiff[:2]))
    if readers is None:
        return 1
    short, long, entry = readers
    try:
        first = long.unpack_from(tiff, 4)[0] + 2
        count = short.unpack_from(tiff, first - 2)[0]
        for start in range(first, first + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = entry.unpack_from(tiff, start)
            if tag != _ORIENTATION:
                continue
            # The standard asks for a SHORT, but writers use every integer type.
            if kind in (_SHORT, _SIGNED_SHORT):
                value = short.unpack_from(tiff, start + 8)[0]
            elif kind in (_LONG, _SIGNED_LONG):
                value = long.unpack_from(tiff, start + 8)[0]
            else:
                value = tiff[start + 8] if kind == _BYTE else 1
            return value if 1 <= value <= 8 else 1
    except (error, IndexError):
        pass
    return 1
