"""The orientation tag of an EXIF block, read by the same code as in the JPEG header's parser."""

from pathlib import Path

from ssdserve.native.library import Library

_read = Library(Path(__file__).with_suffix(".c")).function("orientation_of", "pi", brief=True)


def orientation_of(tiff: bytes) -> int:
    """1 to 8, from a TIFF header and what follows it. Missing or broken EXIF means 1, upright."""
    return _read(bytes(tiff), len(tiff))
