"""`ssdserve detect` on a folder and on tar shards, beside `Detector` and `Client`; and its memory.

The files are hard links, so that they fit in the page cache. Every row of every output is checked.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from ssdserve.calls.methods import Caller
from ssdserve.client.sync import Client
from ssdserve.errors import SetupError
from ssdserve.scripts.bench.one_caller import large_call, rate_of
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.local_server import local_server
from ssdserve.scripts.output.parquet import pq
from ssdserve.server.detector import Detector

# Of --seconds, whose default so gives 125,000 and 35,000 files.
_FILES_A_SECOND, _SERVED_A_SECOND = 25_000, 7_000
_FEW_IDS, _MANY_IDS = 10_000, 1_000_000
_MEMORY_SECONDS = 5  # a shorter run leaves out the million ids, which take half a minute
_SHARD_ROUNDS = 20  # times that a shard holds each photo
_DISTINCT_SHARDS = 4  # together far larger than a processor's cache


def run(setup: Setup) -> Iterator[Row]:
    photos, seconds, call = setup.standard, setup.seconds / 3, large_call(setup)
    scale = setup.seconds if setup.on_gpu else setup.seconds / 100
    count, served = (max(round(n * scale), call) for n in (_FILES_A_SECOND, _SERVED_A_SECOND))
    with TemporaryDirectory(prefix="ssdserve-bench-") as name, ThreadPoolExecutor() as threads:
        # All that takes time to start does so at once, and is done before anything is measured.
        folder = Path(name)
        opening = threads.submit(Detector, setup.model, use_gpu=setup.use_gpu)
        making = [
            threads.submit(make_files, photos, folder / "served", served),
            threads.submit(make_files, photos, folder / "photos", count),
            threads.submit(make_shards, photos, folder, count),
        ]
        with local_server(*setup.server_flags) as server, Client(server.address) as client:
            detector, (_, files, shards) = opening.result(), [each.result() for each in making]
            peer = "Client.detect", rate_of(client.detect, photos, seconds, call)
            command = DetectCommand(folder, client, photos, "--server", server.address)
            rate = command.to_json("served", served)
        yield Row("detect --server, folder to JSON", "images/s", rate, *peer, f"{served:,} files")

        with detector:
            peer = "Detector", rate_of(detector.detect, photos, seconds, call)
            flags = "--server", "", "--model", str(setup.model.resolve())
            command = DetectCommand(folder, detector, photos, *flags, "--use-gpu", setup.use_gpu)
        rate = command.to_json("photos", count)
        yield Row("detect, folder to JSON", "images/s", rate, *peer, f"{count:,} files")

        each = _SHARD_ROUNDS * len(photos)
        rate, _ = command.to_parquet(shards, len(shards) * each)
        note = f"{len(shards)} shards of {each:,}"
        yield Row("detect, tar shards to Parquet", "images/s", rate, *peer, note)

        if setup.seconds < _MEMORY_SECONDS or not setup.on_gpu:
            return
        ids = make_ids(files[: count - count % len(photos)], folder)
        few, many = (command.to_parquet(["-"], n, ids[:n])[1] for n in (_FEW_IDS, len(ids)))
        yield Row(f"detect, peak memory, {len(ids):,} ids", "MB", many, f"{_FEW_IDS:,} ids", few)


def make_files(photos: Sequence[Path], files: Path, count: int) -> list[str]:
    """Their names in the new folder `files`. In that order they go round the photos."""
    files.mkdir()
    names = [f"{number:07}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        if number < len(photos):
            shutil.copyfile(photos[number], files / name)
        else:
            (files / name).hardlink_to(files / names[number % len(photos)])
    return names


def make_shards(photos: Sequence[Path], folder: Path, count: int) -> list[str]:
    each = _SHARD_ROUNDS * len(photos)
    names = [f"shard-{number:04}.tar" for number in range(-(-count // each))]
    for number, name in enumerate(names):
        if number >= _DISTINCT_SHARDS:
            (folder / name).hardlink_to(folder / names[number % _DISTINCT_SHARDS])
            continue
        with tarfile.open(folder / name, "w", dereference=True) as shard:
            for place, photo in enumerate(islice(cycle(photos), each)):
                shard.add(photo, f"{place:06}.jpg")
    return names


def make_ids(files: Sequence[str], folder: Path) -> list[str]:
    """More paths to the same files, in an order that still goes round the photos."""
    ids = []
    for number in range(-(-_MANY_IDS // len(files))):
        (link := folder / f"disk-{number}").symlink_to("photos")
        ids += [f"{link}/{name}" for name in files]
    return ids[:_MANY_IDS]


class DetectCommand:
    """Runs `detect` as a user would. Its rates leave out the start and the exit."""

    def __init__(self, folder: Path, peer: Caller, photos: Sequence[Path], *flags: str) -> None:
        """The command must give the boxes that `peer` gives for the photos."""
        options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
        self._command = [sys.executable, "-m", "ssdserve", "detect", *flags, *options]
        self._folder = folder
        self._known = peer.detect(photos, **OPTIONS)

    def to_json(self, source: str, count: int) -> float:
        command = [*self._command, source, "--json"]
        with subprocess.Popen(command, 0, stdout=subprocess.PIPE, cwd=self._folder) as process:
            parts = []
            while process.stdout and (part := process.stdout.read(1 << 20)):
                parts.append((time.monotonic(), part))
        lines = b"".join(part for _, part in parts).splitlines()
        wanted = islice(cycle([each.to_dict()["detections"] for each in self._known]), count)
        _check(process, [json.loads(line).get("detections") for line in lines] == list(wanted))
        seconds = parts[-1][0] - parts[0][0]
        return (count - parts[0][1].count(b"\n")) / seconds if seconds else 0

    def to_parquet(
        self, sources: Sequence[str], count: int, ids: Sequence[str] = ()
    ) -> tuple[float, float]:
        """The rate from the journal's opening to the finished file, and the peak memory in MB."""
        out, journal = self._folder / "out.parquet", self._folder / "out.parquet.partial"
        (listed := self._folder / "ids.txt").write_text("\n".join(ids), "utf-8")
        command = [*self._command, *sources, "--out", out.name]
        with (
            listed.open() as stdin,
            subprocess.Popen(command, stdin=stdin, cwd=self._folder) as process,
        ):
            began, peak, watched = 0.0, 0, psutil.Process(process.pid)
            while process.poll() is None and not out.exists():
                began = began or (time.monotonic() if journal.exists() else 0)
                peak = max(peak, watched.memory_info().rss)
                time.sleep(0.01)
            seconds = time.monotonic() - began
        _check(process, out.exists() and self._holds_the_known_boxes(out, count))
        out.unlink()
        return count / seconds, peak / 1e6

    def _holds_the_known_boxes(self, out: Path, count: int) -> bool:
        found = pq.read_table(out, columns=["detections"])["detections"].combine_chunks()
        wanted = list(islice(cycle([each.boxes for each in self._known]), count))
        boxes = found.flatten().field("box").flatten().to_numpy().reshape(-1, 4)
        counts = found.value_lengths().to_pylist()
        return counts == list(map(len, wanted)) and np.array_equal(boxes, np.concatenate(wanted))


def _check(process: subprocess.Popen[bytes], is_right: bool) -> None:
    if process.returncode:
        raise SetupError(f"detect ended with status {process.returncode}; any error is above")
    if not is_right:
        raise SetupError("detect gave other boxes than its peer did")
