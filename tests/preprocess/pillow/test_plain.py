"""The quick way for plain PNG and WebP files changes no pixel and no verdict."""

import random

import numpy as np
import pytest
from PIL import ImageFile

from ssdserve import DetectError
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow import formats
from ssdserve.preprocess.pillow.decode import decode_on_host
from tests.support import image_files as files

PICTURE = files.picture(67, 45)
GHOST = PICTURE.convert("RGBA")
GHOST.putalpha(PICTURE.convert("L"))
PLAIN = {
    "png": files.saved(PICTURE, "PNG", exif=files.exif(6)),
    "png with alpha": files.saved(GHOST, "PNG"),
    "animated png": files.saved(PICTURE, "PNG", save_all=True, append_images=[PICTURE.rotate(9)]),
    "bare webp": files.saved(PICTURE, "WEBP"),
    "webp": files.saved(PICTURE, "WEBP", exif=files.exif(8)),
    "webp with alpha": files.saved(GHOST, "WEBP"),
    "lossless webp": files.saved(PICTURE, "WEBP", lossless=True),
    "lossless webp with alpha": files.saved(GHOST, "WEBP", lossless=True),
}


def outcome(data):
    try:
        image = decode_on_host(data, Limits(max_pixels=1_000_000), True)
    except DetectError as error:
        return error.code
    return image.pixels.shape, image.pixels.tobytes(), image.orientation, image.partial


@pytest.mark.parametrize("name", PLAIN)
def test_whole_and_damaged_files_end_as_in_pillow(name, monkeypatch):
    chooser, whole = random.Random(name), PLAIN[name]
    cases = [whole, *(whole[:-cut] for cut in range(1, 24))]
    for _ in range(150):
        at = chooser.randrange(chooser.choice([40, len(whole)]))
        cases.append(whole[:at] + chooser.choice([b"", chooser.randbytes(1) + whole[at + 1 :]]))
    quick = list(map(outcome, cases))
    for quick_way in ("plain_pixels", "bare_webp_pixels"):
        monkeypatch.setattr(formats, quick_way, lambda *_: None)
    assert [n for n, case in enumerate(cases) if outcome(case) != quick[n]] == []


@pytest.mark.parametrize("name", PLAIN)
def test_pillow_does_not_decode_a_plain_file(name, monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    assert decode_on_host(PLAIN[name], Limits(), False).pixels.dtype == np.uint8
