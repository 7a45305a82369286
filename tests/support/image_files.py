"""Image files as they really come, all generated, each beside the clean picture it stands for."""

import base64
import re
import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image

from ssdserve.errors import ErrorCode

# What a camera does to the upright picture when it records each orientation.
_STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
XMP_KEY = b"XML:com.adobe.xmp\0\0\0\0\0"


def picture(width=96, height=64, seed=0):
    """Smooth colour with a little grain, and no symmetry."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), np.int16)
    grain = random.integers(-6, 7, (height, width, 1))
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def saved(image, format="JPEG", **settings):
    file = BytesIO()
    image.copy().save(file, format, **settings)
    return file.getvalue()


def pillow_pixels(data):
    return np.asarray(Image.open(BytesIO(data)).convert("RGB"))


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def with_segments(jpeg, *segments):
    return jpeg[:2] + b"".join(segments) + jpeg[2:]


def exif(orientation, order="<"):
    """An APP1 payload with the orientation as its second tag."""
    tiff = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, 2)
    tiff += struct.pack(order + "HHI4s", 0x010F, 2, 4, b"cam\0")
    tiff += struct.pack(order + "HHIHH", 0x0112, 3, 1, orientation, 0)
    return b"Exif\0\0" + tiff + bytes(4)


def as_stored(upright, orientation):
    return upright.transpose(_STORED_AS[orientation]) if orientation > 1 else upright


def turned_jpeg(upright, orientation, order="<", **settings):
    """A JPEG that shows as `upright` once its orientation is applied."""
    jpeg = saved(as_stored(upright, orientation), **settings)
    return with_segments(jpeg, segment(0xE1, exif(orientation, order)))


def png_chunk(name, payload):
    checksum = struct.pack(">I", zlib.crc32(name + payload))
    return struct.pack(">I", len(payload)) + name + payload + checksum


def png_header(width, height, bits=8):
    header = struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header)


def png_48_bit(image, scale=257):
    rows = (np.asarray(image, np.uint16) * scale).astype(">u2")
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return png_header(*image.size, 16) + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")


def tiff(samples, tags=None, deflate=False):
    """Any array as one strip in its own byte order, with `tags` over those that describe it."""
    order = ">" if samples.dtype.byteorder == ">" else "<"
    height, width, bands = np.atleast_3d(samples).shape
    strip = zlib.compress(samples.tobytes()) if deflate else samples.tobytes()
    usual = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8 if deflate else 1}
    usual |= {262: 2 if bands == 3 else 1, 273: 8, 277: bands, 278: height, 279: len(strip)}
    tags = usual | {339: " uif".index(samples.dtype.kind)} | (tags or {})
    start = (b"MM" if order == ">" else b"II") + struct.pack(order + "HI", 42, 8 + len(strip))
    entries = [struct.pack(order + "HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags)]
    return start + strip + struct.pack(order + "H", len(tags)) + b"".join(entries) + bytes(4)


def with_frame_header(jpeg, *, bits=8, size=None):
    """The same data under a frame header that claims something else."""
    start = re.search(rb"\xff[\xc0\xc2]\x00[\x11\x14]", jpeg).end()
    shape = struct.pack(">HH", size[1], size[0]) if size else jpeg[start + 1 : start + 5]
    return jpeg[:start] + bytes([bits]) + shape + jpeg[start + 5 :]


def with_scans(progressive, extra):
    """The last scan repeated `extra` times, which makes a small file slow to decode."""
    last = progressive[progressive.rindex(b"\xff\xda") : -2]
    return progressive[:-2] + last * extra + b"\xff\xd9"


def awkward_files(image):
    """{name: (file, clean file)}: pairs that must give exactly the same upright pixels."""
    jpeg, png = saved(image, quality=90), saved(image, "PNG")
    progressive = saved(image, quality=90, progressive=True)
    other = picture(*image.size, seed=99)
    thumbnail = saved(other.resize((16, 12)))
    tables = jpeg.index(b"\xff\xdb")
    grey, palette, with_alpha = image.convert("L"), image.quantize(64), image.convert("RGBA")
    with_alpha.putalpha(other.convert("L"))
    deep_grey = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    unit_grey = Image.fromarray(np.asarray(grey, np.float32) / 255)
    grey_png, palette_png = saved(grey, "PNG"), saved(palette.convert("RGB"), "PNG")
    text = png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(b"x" * (4 << 20)))

    def frames():
        return {"save_all": True, "append_images": [other.copy()]}

    def beside_jpeg(*segments):
        return with_segments(jpeg, *segments), jpeg

    def beside_its_look(clear, format, **settings):
        data = saved(clear, format, **settings)
        colour = np.asarray(Image.open(BytesIO(data)).convert("RGBA"), float)
        alpha = colour[..., 3:] / 255
        look = (colour[..., :3] * alpha + 255 * (1 - alpha)).round().astype(np.uint8)
        return data, saved(Image.fromarray(look), "PNG")

    def in_bits(bits):
        return (np.asarray(grey) * ((2**bits - 1) / 255)).round().astype(np.uint16)

    overshot = np.asarray(unit_grey).copy()
    overshot[0, 0] = 1.02
    spotted = grey.copy()
    spotted.putpixel((0, 0), 255)

    return {
        "exif cut short": beside_jpeg(segment(0xE1, exif(6)[:22])),
        "exif of junk": beside_jpeg(segment(0xE1, b"Exif\0\0" + bytes(range(200)))),
        "exif pointing outside": beside_jpeg(segment(0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f")),
        "orientation 0": beside_jpeg(segment(0xE1, exif(0))),
        "orientation 9": beside_jpeg(segment(0xE1, exif(9))),
        "second exif": beside_jpeg(segment(0xE1, exif(1)), segment(0xE1, exif(6))),
        "thumbnail": beside_jpeg(segment(0xE1, exif(1) + thumbnail)),
        "broken colour profile": beside_jpeg(segment(0xE2, b"ICC_PROFILE\0")),
        "megabytes of metadata": beside_jpeg(*[segment(0xE2, b"\xff\xd9\xff\xda" * 16000)] * 64),
        "junk between segments": (jpeg[:tables] + b"junk\0\xff\0\xff\xff" + jpeg[tables:], jpeg),
        "junk after the end": (jpeg + b"junk\xff\xda\xff" * 100, jpeg),
        "another file after the end": (progressive + thumbnail, progressive),
        "no end marker": (jpeg[:-2], jpeg),
        "progressive, no end marker": (progressive[:-2], progressive),
        "mpo": (saved(image, "MPO", quality=90, **frames()), jpeg),
        "line end before the start": (b"\r\n" + jpeg, jpeg),
        "length before the start": (struct.pack("<I", len(jpeg)) + progressive, progressive),
        "padding before the end": (jpeg[:-2] + bytes(500) + jpeg[-2:], jpeg),
        "zeros for the scan's range": (jpeg.replace(b"\x11\0\x3f\0", b"\x11\0\0\0", 1), jpeg),
        "png with alpha": beside_its_look(with_alpha, "PNG"),
        "grey png with alpha": beside_its_look(with_alpha.convert("LA"), "PNG"),
        "png with a clear colour": beside_its_look(grey, "PNG", transparency=grey.getpixel((9, 9))),
        "palette png": beside_its_look(palette, "PNG", transparency=bytes(range(0, 256, 4))),
        "gif with a clear colour": beside_its_look(palette, "GIF", transparency=3),
        "webp with alpha": beside_its_look(with_alpha, "WEBP", lossless=True, exact=True),
        "tiff with alpha": beside_its_look(with_alpha, "TIFF"),
        "png turned by xmp alone": (png[:33] + png_chunk(b"iTXt", XMP_KEY + XMP) + png[33:], png),
        "jpeg turned by xmp alone": (saved(image, quality=90, xmp=XMP), jpeg),
        "48-bit png": (png_48_bit(image), png),
        "16-bit grey png": (saved(deep_grey, "PNG"), grey_png),
        "png with megabytes of text": (png[:33] + text + png[33:], png),
        "png with a damaged comment": (png[:33] + b"\0\0\0\3tEXta\0b0000" + png[33:], png),
        "png with no end": (png[:-12], png),
        "animated png": (saved(image, "PNG", **frames()), png),
        "webp": (saved(image, "WEBP", lossless=True), png),
        "animated webp": (saved(image, "WEBP", lossless=True, **frames()), png),
        "animated gif": (saved(palette, "GIF", **frames()), palette_png),
        "bmp": (saved(image, "BMP"), png),
        "tiff of two pages": (saved(image, "TIFF", compression="tiff_lzw", **frames()), png),
        "big tiff": (saved(image, "TIFF", big_tiff=True), png),
        "16-bit tiff": (saved(deep_grey, "TIFF"), grey_png),
        **{f"{bits} bits in 16": (tiff(in_bits(bits)), grey_png) for bits in (8, 10, 12, 14)},
        "big-endian 16-bit tiff": (tiff(in_bits(16).astype(">u2"), deflate=True), grey_png),
        "16-bit tiff, white is zero": (tiff(~in_bits(16), {262: 0}), grey_png),
        "floats, one over 1": (tiff(overshot), saved(spotted, "PNG")),
        "floating-point tiff": (saved(unit_grey, "TIFF"), grey_png),
    }


def bad_files(image):
    """{name: (file, its error code, words that the message must have)}."""
    jpeg, png = saved(image, quality=90), saved(image, "PNG")
    progressive = saved(image, quality=90, progressive=True)
    text = base64.b64encode(jpeg)
    colour, grey = np.asarray(image, np.uint16), np.asarray(image.convert("L"), np.uint16)
    huffman = jpeg.index(b"\xff\xc4") + 5
    not_an_image = {
        "base64": text,
        "data URL": b"data:image/jpeg;base64," + text,
        "HTML": b"\xef\xbb\xbf\n<!DOCTYPE html><html><title>404 Not Found</title></html>",
        "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
        "JSON": b'{"error": "not found"}',
        "PDF": saved(image, "PDF"),
        "PostScript": saved(image, "EPS"),
        "MP4": b"\0\0\0\x18ftypisom\0\0\2\0isommp41" + bytes(100),
        "Matroska": b"\x1a\x45\xdf\xa3" + bytes(100),
        "ZIP": b"PK\3\4" + bytes(100),
        "URL": b"https://example.com/cat.jpg",
        "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
        "conversion to text": jpeg.decode(errors="replace").encode(),
        "plain text": b"BMW for sale, as new, one careful owner\n",
        "zeros": bytes(1000),
        "01 02 03": bytes(range(1, 200)),
    }
    unsupported = {
        "12-bit": with_frame_header(jpeg, bits=12),
        "SVG": b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>',
        "JPEG 2000": saved(image, "JPEG2000"),
        "Netpbm": saved(image, "PPM"),
        "CgBI": png[:8] + png_chunk(b"CgBI", bytes(4)) + png[8:],
        "camera raw": tiff(colour.astype("u1"), {50706: 0x401}),
        "a camera raw": tiff(colour.astype("u1"), {254: 1, 330: 8}),
        "a camera raw file": tiff(grey, {262: 32803}),
        "planar TIFF of 16-bit": tiff(colour * 257, {284: 2}),
        "3-band TIFF of 32-bit floating-point": tiff((colour / 255).astype("f4")),
        "5-band": tiff(np.dstack([colour, grey, grey]).astype("u1")),
        "big-endian": tiff((grey / 255).astype(">f4"), deflate=True),
        "compression 50002": tiff(grey, {259: 50002}),
        "thermal": saved(Image.fromarray(7000 + grey * 6), "PNG"),
        "floating-point samples in the range -": tiff((grey / 128 - 1).astype("f4")),
        "16-bit colour": tiff(colour * 16),
        "colour samples": png_48_bit(image, scale=4),
    }
    whole = {"jpeg": jpeg, "progressive": progressive, "png": png}
    whole |= {name: saved(image, name) for name in ("webp", "gif", "bmp", "tiff", "avif")}
    whole["compressed tiff"] = saved(image, "TIFF", compression="tiff_lzw")
    too_large = {
        "max_pixels": with_frame_header(progressive, size=(65000, 65000)),
        "max_jpeg_segments": with_segments(jpeg, segment(0xFE, b"") * 5000),
        "max_jpeg_scans": with_scans(progressive, 100),
    }
    corrupt = {
        "bad huffman table": jpeg[:huffman] + b"\xfe" * 16 + jpeg[huffman + 16 :],
        "bad png data": png[:41] + bytes(20) + png[61:],
    }
    cut = (ErrorCode.TRUNCATED_IMAGE, "truncated")
    return {
        "empty": (b"", ErrorCode.EMPTY_IMAGE, "empty"),
        "jpeg header alone": (jpeg[:100], *cut),
        **{f"half a {name}": (data[: len(data) * 2 // 3], *cut) for name, data in whole.items()},
        **{name: (data, ErrorCode.NOT_AN_IMAGE, name) for name, data in not_an_image.items()},
        **{name: (data, ErrorCode.UNSUPPORTED_IMAGE, name) for name, data in unsupported.items()},
        **{name: (data, ErrorCode.TOO_LARGE, name) for name, data in too_large.items()},
        **{name: (data, ErrorCode.CORRUPT_IMAGE, "corrupt") for name, data in corrupt.items()},
    }
