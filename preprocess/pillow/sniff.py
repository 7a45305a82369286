"""Tells what a file is from its first bytes, never from its name, and names what is no image."""

import re
from enum import StrEnum

from ssdserve.errors import DetectError, ErrorCode


class Format(StrEnum):
    JPEG = "JPEG"
    PNG = "PNG"
    WEBP = "WebP"
    GIF = "GIF"
    BMP = "BMP"
    TIFF = "TIFF"
    AVIF = "AVIF"
    HEIC = "HEIC"


def _pattern(source: bytes) -> re.Pattern[bytes]:
    return re.compile(source, re.DOTALL)


_HEAD_BYTES = 512
_BRANDS = rb".{4}ftyp(?:.{4}){0,12}?"  # the major brand, or one of the compatible ones after it
_SIGNATURES = (
    (_pattern(rb"\xff\xd8\xff"), Format.JPEG),
    (_pattern(rb"\x89PNG\r\n\x1a\n"), Format.PNG),
    (_pattern(rb"RIFF.{4}WEBP"), Format.WEBP),
    (_pattern(rb"GIF8[79]a"), Format.GIF),
    (_pattern(rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0"), Format.BMP),
    (_pattern(rb"(?:II[*+]\0|MM\0[*+])(?!.{4}CR\x02)"), Format.TIFF),
    (_pattern(_BRANDS + rb"avi[fs]"), Format.AVIF),
    (_pattern(_BRANDS + rb"(?:he[iv][cxms]|m[is]f1)"), Format.HEIC),
)
# After stray bytes, such as a multipart stream's line end or a length, and in no known container.
_LATE_JPEG = _pattern(rb"\xff\xd8\xff[\xc0-\xc4\xdb\xdd\xe0-\xef\xfe]")

_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"
_OTHER_IMAGES = (
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL image"),
    (rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "a JPEG 2000 image"),
    (
        rb"II\*\0.{4}CR|.{4}ftypcrx |FUJIFILMCCD|IIR[OS]|MMOR|IIU\0|FOVb|\0MRM|II.{4}HEAPCCDR",
        "a camera raw file",
    ),
    (rb"8BPS", "a Photoshop document"),
    (rb"\0\0\x01\0[^\0]\0", "a Windows icon"),
    (rb"P[1-7]\s+[#\dW]", "a Netpbm image"),
    (rb"qoif", "a QOI image"),
    (rb"\x76\x2f\x31\x01", "an OpenEXR image"),
    (rb".{128}DICM", "a DICOM file"),
    (_TEXT_START + rb"(?:<[?!][^>]*>\s*)*<svg", "an SVG drawing"),
)
_NOT_IMAGES = (
    (rb"%PDF", "a PDF document"),
    (rb"%!PS", "a PostScript document"),
    (rb".{4}(?:ftyp|moov|mdat)", "an MP4 or QuickTime video; send its frames"),
    (rb"\x1a\x45\xdf\xa3", "a Matroska or WebM video; send its frames"),
    (rb"RIFF.{4}AVI ", "an AVI video; send its frames"),
    (rb"\0\0\0?\x01[\x09\x27\x40\x46\x67\xb3\xba]|G.{187}G.{187}G", "video; send its frames"),
    (rb"RIFF.{4}WAVE|ID3|OggS|fLaC", "a sound file"),
    (rb"PK\x03\x04", "a ZIP archive; unpack it"),
    (rb"\x1f\x8b", "gzip-compressed data; unpack it"),
    (rb"\x93NUMPY", "a NumPy array file; send the array as raw pixels"),
    (rb"\0\x05\x16\x07", "a macOS metadata file (._name), not the photo beside it"),
    (rb"version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"),
    (rb"HTTP/\d", "an HTTP response with its headers; send the body alone"),
    (rb"\s*--\S+\r?\n(?i:content-)", "a multipart body; send the image part alone"),
    (rb"(?:\xef\xbf\xbd){2}|\xc3\xbf\xc3\x98|b['\"]\\x", "a file mangled by conversion to text"),
    (_TEXT_START + rb"[\"']?data:", "a data URL; send the bytes that its base64 text stands for"),
    (_TEXT_START + rb"(?i:https?|rtsp|file|s3)://", "a URL; send the file's bytes"),
    (
        _TEXT_START + rb"(?=<).*?<(?i:!doctype html|html|head|body|title|h1)",
        "an HTML page, perhaps an error or login page",
    ),
    (_TEXT_START + rb"<[?!\w]", "an XML or HTML document, perhaps an error reply"),
    (_TEXT_START + rb"(?:\{\s*[\"}]|\[\s*[\[{\"\d\]])", "JSON text, perhaps an error reply"),
    (
        _TEXT_START + rb"(?:b?[\"'])?(?:/9j/|iVBORw0K|UklGR|R0lGOD|[A-Za-z0-9+/\r\n]{64})",
        "base64 text; send the bytes that it stands for",
    ),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", "plain text"),
    (rb"\0+\Z", "zeros, perhaps a file that was never written"),
)


def format_of(data: bytes | memoryview) -> Format:
    """Raises a DetectError that says what the data is, if it is none of ours."""
    head = bytes(data[:_HEAD_BYTES])
    for signature, found in _SIGNATURES:
        if signature.match(head):
            return found
    if refusal := _named_refusal(head):
        raise refusal
    if _LATE_JPEG.search(head):
        return Format.JPEG
    raise DetectError(
        ErrorCode.NOT_AN_IMAGE,
        f"not an image: it starts with {head[:8].hex(' ')}, which is none of {', '.join(Format)}",
    )


def _named_refusal(head: bytes) -> DetectError | None:
    if not head:
        return DetectError(ErrorCode.EMPTY_IMAGE, "the image is empty (0 bytes)")
    if b"\xff\xd8".startswith(head) or b"\x89PNG\r\n\x1a".startswith(head):
        return DetectError(ErrorCode.TRUNCATED_IMAGE, "the file is truncated in its signature")
    formats = ", ".join(Format)
    for source, name in _OTHER_IMAGES:
        if _pattern(source).match(head):
            return DetectError(ErrorCode.UNSUPPORTED_IMAGE, f"this is {name}; use one of {formats}")
    for source, name in _NOT_IMAGES:
        if _pattern(source).match(head):
            return DetectError(ErrorCode.NOT_AN_IMAGE, f"not an image: this is {name}")
    return None
