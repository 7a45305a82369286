"""The header parser on any bytes: it declines, refuses as the host would, or describes the file."""

import contextlib
import random
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.header import LIBRARY, RECORDS, Kind, parse_header
from ssdserve.preprocess.pillow.decode import decode_on_host, probe
from tests.preprocess.jpeg.mutation import mutated, originals, progressive_originals
from tests.support.image_files import picture, saved, segment, turned_jpeg, with_segments

LIMITS = Limits(max_pixels=300_000)
ORIGINALS = originals() + progressive_originals()
PLAIN = saved(picture())
seeded = settings(max_examples=400, derandomize=True, database=None, deadline=None)


def segments_of(data):
    """Those of a file from Pillow, the last with the scan's data."""
    found, start = [], 2
    while data[start + 1] != 0xDA:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        found.append(data[start:end])
        start = end
    return [*found, data[start:]]


def check(data):
    """Whether the parser took the file. The kernels index the file by the record unchecked."""
    try:
        header = parse_header(data, LIMITS, RECORDS)
    except DetectError as error:
        assert error.code is ErrorCode.TOO_LARGE
        with pytest.raises(DetectError) as on_host:
            probe(data, LIMITS)
        assert str(on_host.value) == str(error)
        return False
    if header is None:
        return False
    (record,) = np.frombuffer(header.record, RECORDS[header.kind].dtype)
    if header.kind == Kind.SEQUENTIAL:
        scans = record["scans"]
        starts, ends = record["scan_start"][:scans], record["scan_end"][:scans]
        huffman_at, quantisers_at = record["table_at"][:, :2], record["table_at"][:, 2]
        assert all(1 <= blocks <= 10 for blocks in record["mcu_blocks"][:scans])
    else:
        scans = record["scans"][: record["scan_count"]]
        starts, ends, huffman_at = scans["start"], scans["end"], scans["table_at"]
        quantisers_at = record["quantiser_at"]
        assert all(first <= last < 64 for first, last in scans[["first", "last"]].tolist())
    assert all(2 < start <= end <= len(data) for start, end in zip(starts, ends, strict=True))
    for at in quantisers_at[record["across"] > 0].tolist():
        assert at + (129 if data[at] >> 4 else 65) <= len(data)
    for at in huffman_at.ravel().tolist():
        symbols = sum(data[at : at + 16])
        assert at < 2 or (symbols <= 256 and at + 16 + symbols <= len(data))
    with contextlib.suppress(DetectError):  # then the kernels must flag it: see test_fuzz.py
        assert (header.width, header.height) == probe(data, LIMITS)
    return True


def test_mutants():
    rng = random.Random(0)
    taken = sum(check(mutated(rng, rng.choice(ORIGINALS))) for _ in range(10_000))
    assert 2000 < taken < 9000


@seeded
@given(st.binary(max_size=200))
def test_any_bytes_after_the_signature(tail):
    check(b"\xff\xd8\xff" + tail)


any_segment = st.builds(
    segment,
    st.sampled_from([0xC0, 0xC1, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD, 0xE0, 0xE1, 0xEE])
    | st.integers(0, 255),
    st.builds(
        bytes.__add__,
        st.sampled_from([b"", b"JFIF\0", b"Adobe", b"Exif\0\0II*\0", b"\x08\0\x10\0\x10\x01"]),
        st.binary(max_size=20),
    ),
)


@seeded
@given(st.lists(st.tuples(st.integers(0, 9), any_segment | st.sampled_from(segments_of(PLAIN)))))
def test_any_segments_among_the_right_ones(insertions):
    segments = segments_of(PLAIN)
    for index, inserted in insertions:
        segments.insert(index, inserted)
    check(b"".join([b"\xff\xd8", *segments]))


def test_a_file_cut_inside_its_header_is_declined():
    scan = PLAIN.index(b"\xff\xda") + 14
    assert [check(PLAIN[:end]) for end in range(scan + 1)] == [False] * scan + [True]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("order", "<>")
def test_orientation_is_the_hosts(orientation, order):
    data = turned_jpeg(picture(), orientation, order)
    on_host = decode_on_host(data, LIMITS, allow_partial=False)
    assert parse_header(data, LIMITS).orientation == on_host.orientation == orientation


def test_limits_are_refused_by_name():
    with pytest.raises(DetectError, match="pixels"):
        parse_header(PLAIN, Limits(max_pixels=96 * 64 - 1))
    assert parse_header(PLAIN, Limits(max_pixels=96 * 64))
    count = len(segments_of(PLAIN))
    assert parse_header(PLAIN, Limits(max_jpeg_segments=count))
    with pytest.raises(DetectError, match="max_jpeg_segments"):
        parse_header(with_segments(PLAIN, segment(0xFE, b"")), Limits(max_jpeg_segments=count))


@pytest.mark.parametrize(
    "data",
    [saved(picture().convert("CMYK")), saved(picture(), "PNG")],
    ids=["CMYK", "PNG"],
)
def test_other_kinds_are_left_to_pillow(data):
    assert parse_header(data, LIMITS) is None


def test_scratch_memory_grows_with_the_pixels():
    tile = np.asarray(picture(320, 240))
    per_pixel = []
    for repeats in (5, 16):  # 2 and 20 megapixels
        pixels = np.tile(tile, (repeats, repeats, 1))
        header = parse_header(saved(Image.fromarray(pixels)), Limits())
        per_pixel.append(header.scratch_bytes / (header.width * header.height))
    assert per_pixel[1] <= per_pixel[0] < 2


DRIVER = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
  int taken = 0;
  for (unsigned size; fread(&size, 4, 1, stdin);) {
    char *file = malloc(size), *record = calloc(RECORD_BYTES, 1);
    if (fread(file, 1, size, stdin) != size) return 2;
    Header header;
    read_headers(&(Span){(size_t)file, size}, 1, &(Bounds){1L << 40, 4096, 99}, &header, record);
    taken += header.kind == KIND_SEQUENTIAL || header.kind == KIND_PROGRESSIVE;
    free(file), free(record);
  }
  printf("%d", taken);
}"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_parser_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    program, source = tmp_path / "parse", (LIBRARY.source + DRIVER).encode()
    subprocess.run(["gcc", *flags, "-o", program, "-xc", "-"], input=source, check=True)
    rng, turned = random.Random(1), turned_jpeg(picture(16, 8), 6)
    small = [turned, *(data for data in ORIGINALS if len(data) < 8000)]
    files = [mutated(rng, rng.choice(small)) for _ in range(10_000)]
    for data in turned, saved(picture(16, 8), progressive=True):
        frame = max(data.find(b"\xff\xc0"), data.find(b"\xff\xc2"))
        files += [data[:end] for end in range(len(data))]
        files.append(data[: frame + 5] + (65500).to_bytes(2) * 2 + data[frame + 9 :])
    stream = b"".join(len(data).to_bytes(4, "little") + data for data in files)
    assert int(subprocess.check_output([program], input=stream)) > 2000
