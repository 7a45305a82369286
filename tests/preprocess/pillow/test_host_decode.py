import csv
import random
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from ssdserve import RawPixels
from ssdserve.calls.sources import content_of
from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import Limits
from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.jpeg.header import orientation_of
from ssdserve.preprocess.pillow import jpeg
from ssdserve.preprocess.pillow.decode import decode_on_host, probe, raw_to_rgb
from tests.support import image_files as files
from tests.support.material import photos, shared

PICTURE = files.picture()
AWKWARD = files.awkward_files(PICTURE)
BAD = files.bad_files(PICTURE)
JPEG_KINDS = {
    "baseline": {},
    "optimised": {"optimize": True},
    "restarts": {"restart_marker_blocks": 1},
    "progressive": {"progressive": True},
    "progressive restarts": {"progressive": True, "restart_marker_blocks": 2},
}


def decode(data, allow_partial=False):
    return decode_on_host(data, Limits(), allow_partial)


def refusal(data, allow_partial=False):
    with pytest.raises(DetectError) as caught:
        decode(data, allow_partial)
    return caught.value


def upright(decoded):
    image = Image.fromarray(decoded.pixels)
    image.getexif()[0x0112] = decoded.orientation
    return np.asarray(ImageOps.exif_transpose(image))


def distance(pixels, image):
    return np.abs(pixels.astype(int) - np.asarray(image)).mean()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_jpeg_suite_gives_pillows_pixels_or_a_clear_error():
    root = shared("jpeg")
    for row in csv.DictReader((root / "manifest.tsv").read_text().splitlines(), delimiter="\t"):
        data = (root / row["path"]).read_bytes()
        if row["pillow_decodes"] == "yes":
            decoded = decode(data, allow_partial=True)
            assert decoded.partial == bool(re.search("partial_|-missing-[ad]c", row["path"]))
            assert np.array_equal(decoded.pixels, files.pillow_pixels(data)), row["path"]
            assert decoded.orientation == (Image.open(BytesIO(data)).getexif().get(0x0112) or 1)
            assert probe(data, Limits()) == (int(row["width"]), int(row["height"]))
        elif row["path"] == "pillow/truncated_jpeg.jpg":  # it lacks only half its end marker
            assert np.array_equal(decode(data).pixels, files.pillow_pixels(data + b"\xd9"))
        else:
            cause = f"{row['precision']}-bit JPEG;|DNL|lossless arithmetic|truncated"
            assert re.search(cause, refusal(data).message), row["path"]


def test_photos_give_pillows_pixels_with_or_without_their_end_marker():
    for path in photos(12):
        data = path.read_bytes()
        for variant in (data, data[:-2]):
            assert np.array_equal(decode(variant).pixels, files.pillow_pixels(data))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_file_gives_the_clean_files_pixels(name):
    data, clean = AWKWARD[name]
    decoded = decode(data)
    assert np.array_equal(decoded.pixels, files.pillow_pixels(clean))
    assert (decoded.orientation, decoded.partial) == (1, False)
    assert probe(data, Limits()) == PICTURE.size


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named(name):
    data, code, words = BAD[name]
    error = refusal(data)
    assert error.code == code
    assert words in error.message


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_orientation_is_pillows(orientation, order):
    data = files.turned_jpeg(PICTURE, orientation, order)
    expected = ImageOps.exif_transpose(Image.open(BytesIO(data)))
    assert np.array_equal(upright(decode(data)), expected)
    assert distance(upright(decode(data)), PICTURE) < 5


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_other_formats_are_turned_exactly_once(format, orientation):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    stored = files.as_stored(PICTURE, orientation)
    data = files.saved(stored, format, exif=files.exif(orientation))
    decoded = decode(data)
    assert distance(upright(decoded), PICTURE) < 6
    assert probe(data, Limits()) == decoded.pixels.shape[1::-1]


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "HEIF"])
def test_broken_exif_in_other_formats_changes_nothing(format):
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    exif = Image.Exif()
    exif[0x010F] = "the camera's maker"
    clean = files.saved(PICTURE, format, exif=exif.tobytes())
    assert clean.count(b"MM\0*") == 1
    broken = decode(clean.replace(b"MM\0*", b"junk"))
    assert np.array_equal(upright(broken), files.pillow_pixels(clean))


def test_orientation_may_have_any_integer_type():
    for kind, layout in ((1, "B3x"), (3, "H2x"), (4, "I")):
        tiff = b"MM" + struct.pack(">HIHHHI" + layout, 42, 8, 1, 0x0112, kind, 1, 6)
        assert orientation_of(tiff) == 6
        assert {orientation_of(tiff[:length]) for length in range(len(tiff))} <= {1, 6}


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    error = refusal(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64))
    assert error.code == ErrorCode.UNSUPPORTED_IMAGE
    assert ".[heic]" in error.message


@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_a_jpeg_cut_anywhere_is_truncated_or_has_lost_nothing(kind):
    data = files.saved(files.picture(40, 32), quality=85, **JPEG_KINDS[kind])
    whole = files.pillow_pixels(data)
    passed = []
    for length in range(1, len(data)):
        try:
            assert np.array_equal(decode(data[:length]).pixels, whole), length
            passed.append(len(data) - length)
        except DetectError as error:
            assert error.code == ErrorCode.TRUNCATED_IMAGE, length
    assert 2 in passed
    assert max(passed) <= 4


def with_harmless_warning(data):
    """libjpeg reports only its first warning, so this one hides any other."""
    return data.replace(b"JFIF\0\1", b"JFIF\0\3", 1)


@pytest.mark.parametrize("disguise", [bytes, with_harmless_warning])
@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_an_end_marker_does_not_pass_a_cut_jpeg_for_whole(kind, disguise):
    data = disguise(files.saved(files.picture(40, 32), quality=85, **JPEG_KINDS[kind]))
    assert not decode(data).partial
    first_scan = data.index(b"\xff\xda") + 14
    for length in range(first_scan, len(data) - 4):
        cut = data[:length] + b"\xff\xd9"
        assert refusal(cut).code == ErrorCode.TRUNCATED_IMAGE, length
    assert decode(data[:-9] + b"\xff\xd9", allow_partial=True).partial


@pytest.mark.parametrize(
    ("kind", "disguise"),
    [(kind, bytes) for kind in JPEG_KINDS]
    + [(kind, with_harmless_warning) for kind in ("baseline", "restarts", "progressive restarts")],
)
def test_a_lost_packet_is_noticed(kind, disguise):
    data = disguise(files.saved(files.picture(320, 240), quality=90, **JPEG_KINDS[kind]))
    for start in range(data.index(b"\xff\xda") + 20, len(data) - 1470, 397):
        damaged = data[:start] + data[start + 1460 :]
        assert refusal(damaged).code in ("truncated_image", "corrupt_image"), start


@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_padding_before_any_marker_is_harmless_and_hides_no_loss(kind):
    data = files.saved(PICTURE, **JPEG_KINDS[kind])
    for padding in (bytes(20), b"\xff" * 3, b"junk" * 9):
        padded = re.sub(rb"(?=\xff[\xc4\xd0-\xd7\xd9\xda])", padding, data)
        assert np.array_equal(decode(padded).pixels, files.pillow_pixels(data))
        assert decode(padded[: len(padded) * 3 // 4] + b"\xff\xd9", allow_partial=True).partial


@pytest.mark.parametrize("kind", ["baseline", "restarts", "progressive"])
def test_a_camera_frame_is_decoded_once_padded_or_not(kind, monkeypatch):
    monkeypatch.setattr(jpeg, "_decode", None)
    data = files.saved(PICTURE, **JPEG_KINDS[kind])
    for variant in (data, data[:-2], b"\r\n" + data, data[:-2] + bytes(99) + data[-2:]):
        assert np.array_equal(decode(variant).pixels, files.pillow_pixels(data))


def answer(source):
    try:
        if isinstance(raw := content_of(source), RawPixels):
            return raw_to_rgb(raw.data, raw.width, raw.height, Layout[raw.format.upper()]).tolist()
        return upright(decode(raw)).tolist()
    except DetectError as error:
        return error.code


@pytest.mark.filterwarnings("ignore")
def test_a_file_and_its_pillow_image_give_one_answer():
    turned = [
        files.saved(files.as_stored(PICTURE, n), format, exif=files.exif(n))
        for n in range(1, 9)
        for format in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")
    ]
    cases = {name: case[0] for name, case in AWKWARD.items()} | dict(enumerate(turned))
    cases |= {name: BAD[name][0] for name in ("camera raw", "thermal", "16-bit colour")}
    compared = 0
    for name, data in cases.items():
        try:
            loaded = Image.open(BytesIO(data))
            loaded.load()
        except (OSError, ValueError):
            continue
        compared += 1
        assert answer(data) == answer(Image.open(BytesIO(data))) == answer(loaded), name
    assert compared > 75
    for data in (BAD["colour samples"][0], BAD["half a jpeg"][0] + b"\xff\xd9"):
        assert answer(Image.open(BytesIO(data))) == refusal(data).code


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("cut_with_end_marker.jpg", ErrorCode.TRUNCATED_IMAGE),
        ("lost_packet.jpg", ErrorCode.TRUNCATED_IMAGE),
        ("lead_crlf.jpg", "clean.jpg"),
        ("ink_alpha.png", "grey.png"),
        ("hidden_rgb.png", "hidden_seen.png"),
        ("float_grey.tif", "grey.png"),
        ("float_one_bright_pixel.tif", "grey.png"),
        ("ten_in_16.tif", "grey.png"),
        *[
            (name, ErrorCode.UNSUPPORTED_IMAGE)
            for name in ("preview.dng", "thermal14.png", "planar16.tif", "float_rgb.tif")
        ],
        ("five_band.tif", ErrorCode.UNSUPPORTED_IMAGE),
        ("cgbi.png", ErrorCode.UNSUPPORTED_IMAGE),
    ],
)
def test_files_that_other_programs_wrote(name, right):
    data = shared(f"odd-files/{name}").read_bytes()
    if isinstance(right, ErrorCode):
        assert refusal(data).code == right
    else:
        clean = files.pillow_pixels(shared(f"odd-files/clean/{right}").read_bytes())
        assert distance(decode(data).pixels, clean) < 0.5


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF"])
def test_allow_partial_keeps_what_there_is_and_says_so(format):
    data = files.saved(PICTURE, format)
    decoded = decode(data[: len(data) * 3 // 4], allow_partial=True)
    assert decoded.partial
    same_rows = (decoded.pixels == files.pillow_pixels(data)).all(axis=(1, 2))
    assert 8 <= same_rows.sum() < PICTURE.height
    assert not decode(data, allow_partial=True).partial


def test_allow_partial_on_progressive_jpegs():
    data = files.saved(PICTURE, progressive=True)
    last_table = data.rindex(b"\xff\xc4")
    for length in (len(data) * 3 // 4, last_table, last_table + 9):
        decoded = decode(data[:length], allow_partial=True)
        assert decoded.partial
        assert distance(decoded.pixels, PICTURE) < 6
    assert not decode(data[:-2], allow_partial=True).partial
    assert refusal(data[:100], allow_partial=True).code == ErrorCode.TRUNCATED_IMAGE


def test_one_threads_allow_partial_never_reaches_another():
    data = BAD["half a jpeg"][0]

    def verdict(allow_partial):
        return decode(data, True).partial if allow_partial else refusal(data).code

    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(verdict, [True, False] * 100))
    assert verdicts == [True, ErrorCode.TRUNCATED_IMAGE] * 100


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_give_pixels_or_a_detect_error():
    chance, limits = random.Random(0), Limits(max_pixels=1_000_000)
    sources = [data for data, _ in AWKWARD.values() if len(data) < 50_000]
    sources.append(files.saved(PICTURE, "AVIF"))
    decoded_count = 0
    for _ in range(2500):
        data = bytearray(chance.choice(sources))
        for _ in range(chance.randint(1, 4)):
            reach = chance.choice((64, min(700, len(data)), len(data)))
            data[chance.randrange(reach)] = chance.choice((0, 255, chance.randrange(256)))
        try:
            pixels = decode_on_host(bytes(data), limits, chance.random() < 0.5).pixels
        except DetectError as error:
            assert not error.retryable
            continue
        decoded_count += 1
        assert (pixels.dtype, pixels.shape) == (np.uint8, (*probe(bytes(data), limits)[::-1], 3))
    assert 500 < decoded_count < 2400


def test_a_damaged_jpeg_that_pillow_decodes_gives_pillows_pixels():
    chance, compared = random.Random(1), 0
    sources = [files.saved(PICTURE, **settings) for settings in JPEG_KINDS.values()]
    for _ in range(1500):
        data = bytearray(chance.choice(sources))
        data[chance.randrange(3, len(data))] = chance.randrange(256)
        try:
            expected = files.pillow_pixels(data)
        except (OSError, SyntaxError):
            continue
        compared += 1
        assert np.array_equal(decode(bytes(data), allow_partial=True).pixels, expected)
    assert compared > 1000


def test_a_marker_is_found_wherever_a_search_is_cut():
    data = files.saved(PICTURE, progressive=True)
    for junk in range((1 << 18) - 2, (1 << 18) + 2):
        padded = data[:2] + b"\xff" * junk + data[2:]
        assert np.array_equal(decode(padded).pixels, files.pillow_pixels(data))


def test_images_converted_in_strips_are_whole():
    image = files.picture(2100, 1100)
    for data in (files.saved(image), files.saved(image.convert("CMYK"))):
        assert np.array_equal(decode(data).pixels, files.pillow_pixels(data))


@pytest.mark.parametrize(
    ("layout", "shape", "conversion"),
    [
        (Layout.NV12, (450, 202), "COLOR_YUV2RGB_NV12"),
        (Layout.BGR, (300, 202, 3), "COLOR_BGR2RGB"),
        (Layout.RGBX, (300, 202, 4), "COLOR_RGBA2RGB"),
        (Layout.GREY, (300, 202), "COLOR_GRAY2RGB"),
    ],
)
def test_raw_pixels_equal_opencvs(layout, shape, conversion):
    cv2 = pytest.importorskip("cv2")
    frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = cv2.cvtColor(frame, getattr(cv2, conversion))
    assert np.array_equal(raw_to_rgb(frame.tobytes(), 202, 300, layout), expected)
