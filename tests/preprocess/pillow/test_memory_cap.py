"""Decoding in a process that may map only so much more than it has already."""

import struct
import subprocess
import sys

import pytest
from PIL import Image

from tests.support import image_files as files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")

CAPPED = """
import resource, sys
from pathlib import Path
from ssdserve.errors import DetectError
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow.decode import decode_on_host

mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + int(sys.argv[1]),) * 2)
for path in sys.argv[2:]:
    try:
        print(decode_on_host(Path(path).read_bytes(), Limits(), False).pixels.shape)
    except DetectError as error:
        print(error.code)
"""


def verdicts(folder, contents, spare_bytes):
    paths = [folder / str(index) for index in range(len(contents))]
    for path, data in zip(paths, contents, strict=True):
        path.write_bytes(data)
    command = [sys.executable, "-c", CAPPED, str(spare_bytes), *paths]
    return subprocess.check_output(command, text=True).splitlines()


def patched(data, start, replacement):
    return data[:start] + replacement + data[start + len(replacement) :]


def tiff_of(tags, counts=None):
    tags = sorted((tags | {258: 8, 262: 1}).items())
    entries = [struct.pack("<HHII", tag, 4, (counts or {}).get(tag, 1), v) for tag, v in tags]
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(entries) + bytes(200)


def test_limits_refuse_before_the_memory_is_spent(tmp_path):
    image, side = files.picture(), 13000
    progressive = files.saved(image, progressive=True)
    largest_allowed = files.with_frame_header(progressive, size=(11000, 11000))
    tiff = files.saved(image, "TIFF")
    bombs = [
        files.with_frame_header(progressive, size=(side, side)),
        files.with_scans(largest_allowed, 1000),
        files.with_segments(largest_allowed, files.segment(0xFE, b"") * 1_000_000),
        files.png_header(side, side) + files.png_chunk(b"IDAT", bytes(100)),
        patched(files.saved(image, "GIF"), 6, struct.pack("<HH", side, side)),
        patched(files.saved(image, "BMP"), 18, struct.pack("<II", side, side)),
        patched(files.saved(image, "WEBP"), 26, struct.pack("<HH", side, side)),
        patched(patched(tiff, 18, struct.pack("<H", side)), 30, struct.pack("<H", side)),
        files.png_header(1, 100_000_000) + files.png_chunk(b"IDAT", bytes(100)),
        tiff_of({256: 16, 257: 16, 259: 8, 322: 32768, 323: 32768, 324: 8, 325: 100}),
        tiff_of({256: 1, 257: 1000, 273: 8, 278: 1}, counts={273: 2_000_000}) + bytes(8_000_000),
    ]
    assert verdicts(tmp_path, bombs, 48 << 20) == ["too_large"] * len(bombs)


def test_a_108_megapixel_progressive_photo_takes_8_bytes_a_pixel(tmp_path):
    data = files.saved(Image.new("RGB", (12000, 9000), "teal"), progressive=True)
    assert verdicts(tmp_path, [data], 8 * 108_000_000) == ["(9000, 12000, 3)"]
    assert verdicts(tmp_path, [data], 48 << 20) == ["out_of_memory"]
