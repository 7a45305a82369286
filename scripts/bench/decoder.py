"""The JPEG decoder alone, from bytes on the host to RGB on the device, beside nvJPEG."""

import io
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ssdserve.errors import SetupError
from ssdserve.limits import MIB
from ssdserve.scripts.bench.decoder_lane import Lane, PinnedFiles
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.workloads import workloads_of

BATCH = 64
PEER = "nvJPEG (torchvision)"
_FRAME = (1920, 1080)
_LARGE_SIZES = ((1632, 1224), (2592, 1944), (3648, 2736), (5184, 3888))  # 2 to 20 megapixels


def run(setup: Setup) -> Iterator[Row]:
    seconds = setup.seconds / 5
    for name, paths in workloads_of(setup).items():
        yield from _beside_nvjpeg(name, [path.read_bytes() for path in paths], seconds)
    yield from _flat_frames(setup.camera)
    yield from _large_frames(setup.camera)


def _beside_nvjpeg(workload: str, files: list[bytes], seconds: float) -> Iterator[Row]:
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg

    def nvjpeg(batch: list[torch.Tensor]) -> None:
        decode_jpeg(batch, mode=ImageReadMode.RGB, device="cuda")
        torch.cuda.synchronize()

    lanes = Lane(files, BATCH), Lane(files, BATCH)
    turns, pinned = cycle(lanes), PinnedFiles(files, BATCH)
    places = list(range(len(files)))

    def from_pinned(batch: list[int]) -> None:
        next(turns).start_pinned(pinned, batch[0], BATCH)

    def rate(work: Callable[[list], None], inputs: list) -> float:
        mean = _mean_seconds(work, inputs, BATCH, seconds)
        for lane in lanes:
            lane.finish()
        return BATCH / mean

    lanes[0].start_pinned(pinned, 1, BATCH)
    _check_pixels(lanes[0], pinned.files[1 : 1 + BATCH])
    tensors = [torch.from_numpy(view) for view in pinned.views[: len(files)]]
    ours, peer = rate(from_pinned, places), rate(nvjpeg, tensors)
    note = "both from pinned memory, one thread; ours parses a batch while the one before decodes"
    yield Row(f"Decoder alone, {workload}, batch {BATCH}", "images/s", ours, PEER, peer, note)

    lanes[0].start(files[:BATCH])
    _check_pixels(lanes[0], files[:BATCH])
    tensors = [tensor.clone() for tensor in tensors]
    ours, peer = rate(lambda batch: next(turns).start(batch), files), rate(nvjpeg, tensors)
    note = "the one thread also copies the files, as front ends do in a server"
    yield Row(f"The same from pageable memory, {workload}", "images/s", ours, PEER, peer, note)

    ours = 1e6 * _mean_seconds(lanes[0].run, files, 1, seconds / 2)
    peer = 1e6 * _mean_seconds(nvjpeg, tensors, 1, seconds / 2)
    yield Row(f"Decoder alone, {workload}, batch 1", "µs", ours, PEER, peer, "from pageable memory")
    batch = list(islice(cycle(files), BATCH))
    note = "from bytes on the device to the planes that resizing reads"
    yield Row(f"Decoder's GPU time, {workload}, batch {BATCH}", "µs", _gpu_us(batch), note=note)


def _flat_frames(photos: Sequence[Path]) -> Iterator[Row]:
    """Each beside the photos themselves, as single frames and in a batch."""
    frames = [_opened(path) for path in photos[:8]]
    bars = (0, _FRAME[1] // 8), (_FRAME[0] // 8, 0)
    letterboxed, pillarboxed = (
        [ImageOps.expand(ImageOps.crop(frame, bar), bar) for frame in frames] for bar in bars
    )
    kinds = {
        "Black": [Image.new("RGB", _FRAME)],
        "Flat": [Image.new("RGB", _FRAME, colour) for colour in ("white", "grey", "blue")],
        "Letterboxed": letterboxed,
        "Pillarboxed": pillarboxed,
    }

    def times(files: list[bytes]) -> tuple[float, float]:
        alone = statistics.mean(_gpu_us([data]) for data in files)
        return alone, _gpu_us(list(islice(cycle(files), BATCH)))

    photo_times = times([path.read_bytes() for path in photos[:8]])
    for kind, images in kinds.items():
        by_tables = [times([_saved(image, fitted) for image in images]) for fitted in (False, True)]
        for count, peer, *ours in zip((1, BATCH), photo_times, *by_tables, strict=True):
            note = "GPU time; the slower of standard and optimised tables"
            yield Row(f"{kind} 1080p frames, batch {count}", "µs", max(ours), "photos", peer, note)


def _large_frames(photos: Sequence[Path]) -> Iterator[Row]:
    """One frame repeated to fill each size, so that detail and bytes a pixel stay the same."""
    tile = np.asarray(_opened(photos[0]).resize((816, 612)))
    smallest: tuple[float, float] | None = None
    for width, height in _LARGE_SIZES:
        data = _saved(Image.fromarray(np.tile(tile, (7, 7, 1))[:height, :width]), False)
        lane, megapixels = Lane([data], 1), width * height / 1e6
        took = 1e6 * _mean_seconds(lane.run, [data], 1, 0.1) / megapixels
        held = lane.workspace.used / MIB / megapixels
        smallest = smallest or (took, held)
        case = f"One image of {megapixels:.0f} megapixels"
        yield Row(f"{case}, time", "µs/megapixel", took, "2 megapixels", smallest[0])
        yield Row(f"{case}, GPU memory", "MiB/megapixel", held, "2 megapixels", smallest[1])


def _opened(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")


def _saved(image: Image.Image, optimised_tables: bool) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85, subsampling="4:2:0", optimize=optimised_tables)
    return file.getvalue()


def _check_pixels(lane: Lane, files: list[bytes]) -> None:
    lane.finish()
    for index in (0, len(files) - 1):
        expected = np.asarray(Image.open(io.BytesIO(files[index])).convert("RGB"))
        if not np.array_equal(lane.pixels(index), expected):
            raise SetupError("the decoder's pixels differ from Pillow's")


def _mean_seconds(work: Callable[[list], None], files: list, count: int, seconds: float) -> float:
    """Of one call with `count` of the files, which are cycled."""
    endless = cycle(files)
    for _ in range(3):
        work(list(islice(endless, count)))
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or not calls:
        work(list(islice(endless, count)))
        calls += 1
    return elapsed / calls


def _gpu_us(files: list[bytes]) -> float:
    lane = Lane(files, len(files))
    return statistics.median(lane.gpu_microseconds(files) for _ in range(5))
