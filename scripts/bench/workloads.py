"""The photos and the options that every end-to-end figure is measured with."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ssdserve.errors import SetupError
from ssdserve.scripts.bench.rows import Setup

PHOTOS = 96
MIN_SCORE, IOU_THRESHOLD = 0.3, 0.6
OPTIONS: dict[str, Any] = {
    "min_score": MIN_SCORE,
    "iou_threshold": IOU_THRESHOLD,
    "nms": "agnostic",
}
ZONE = (0.1, 0.2), (0.6, 0.1), (0.7, 0.8), (0.4, 0.9), (0.2, 0.7)


def workloads_of(setup: Setup) -> dict[str, tuple[Path, ...]]:
    return {"standard": setup.standard, "camera": setup.camera}


def first_jpegs(folder: Path) -> tuple[Path, ...]:
    names = (p for p in folder.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    photos = sorted(path for path in names if not path.name.startswith("."))[:PHOTOS]
    if not photos:
        raise SetupError(f"{folder} holds no JPEG files")
    return tuple(photos)


def as_camera_frames(photos: Sequence[Path], folder: Path) -> tuple[Path, ...]:
    return _converted(photos, folder / "camera", (1920, 1080), quality=85)


def as_substream_frames(photos: Sequence[Path], folder: Path) -> tuple[Path, ...]:
    return _converted(photos, folder / "substream", (640, 360), quality=75)


def as_progressive(
    photos: Sequence[Path], folder: Path, size: tuple[int, int] | None = None
) -> tuple[Path, ...]:
    return _converted(photos, folder / f"progressive-{size}", size, quality=90, progressive=True)


def as_format(photos: Sequence[Path], folder: Path, format: str) -> tuple[Path, ...]:
    """PNG, or WebP at quality 80."""
    return _converted(
        photos, folder / format, None, f".{format.lower()}", quality=80, icc_profile=None
    )


def as_arrays(photos: Sequence[Path]) -> list[np.ndarray]:
    def decode(path: Path) -> np.ndarray:
        with Image.open(path) as photo:
            return np.array(photo.convert("RGB"))

    with ThreadPoolExecutor() as threads:
        return list(threads.map(decode, photos))


def web_mix(standard: Sequence[Path], progressive: Sequence[Path]) -> tuple[Path, ...]:
    pairs = enumerate(zip(standard, progressive, strict=True))
    return tuple(pair[index % 4 == 3] for index, pair in pairs)


def _converted(
    photos: Sequence[Path],
    folder: Path,
    size: tuple[int, int] | None,
    suffix: str = ".jpg",
    **settings: Any,
) -> tuple[Path, ...]:
    def convert(index: int) -> Path:
        path = folder / f"{index:02}{suffix}"
        try:
            with Image.open(photos[index]) as photo:
                frame = photo.convert("RGB").resize(size or photo.size)
        except OSError as error:
            raise SetupError(f"cannot read {photos[index]}: {error}") from error
        frame.save(path, subsampling="4:2:0", **settings)
        return path

    folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as threads:
        return tuple(threads.map(convert, range(len(photos))))


def stand_in_photos(folder: Path) -> tuple[Path, ...]:
    """For a run without photos: cuts of Matplotlib's sample portrait, saved as COCO's are."""
    from matplotlib.cbook import get_sample_data

    paths = tuple(folder / f"stand-in-{index:02}.jpg" for index in range(PHOTOS))
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:
        for index, path in enumerate(paths):
            cut = ImageOps.fit(portrait, (640, 480), centering=(0.5, index / PHOTOS))
            cut.save(path, quality=97, subsampling="4:4:4")
    return paths
