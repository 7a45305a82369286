"""32 sources of 1080p H.264 through `detect_video`, beside a decoder that does nothing else:
PyNvVideoCodec on the GPU, and PyAV on the CPU."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import PIL.Image

from ssdserve.errors import SetupError
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.server.detector import Detector
from ssdserve.system.cpu_limit import cpu_limit
from ssdserve.video.frames import Frame
from ssdserve.video.pipeline import detect_video, require_extra

if TYPE_CHECKING:
    from ssdserve.video.run import VideoRun

SOURCES = 32
_PEER_THREADS = (14, SOURCES)  # it gets the better of the two
_RATE, _BITS_A_SECOND, _SCENES, _SCENE_FRAMES = 30, 4_000_000, 4, 30
_MOST_SPEED = 500  # frames a second of one source, which the clip must outlast
_SETTLING_SECONDS = 0.3


def _events_as_json(frame: Frame) -> object:
    return [json.dumps(event.to_dict()) for event in frame.events]


_SCENE = {
    "lines": {"door": [0.5, 0, 0.5, 1]},
    "zones": {"left": [0, 0, 0.4, 0, 0.4, 1, 0, 1]},
}
CASES: dict[str, tuple[dict[str, Any], Callable[[Frame], object]]] = {
    "boxes": ({}, lambda frame: frame.result.boxes),
    "tracked, with events at a line and a zone": (_SCENE, _events_as_json),
    "tracked, each frame as JSON": ({"track": True}, lambda frame: json.dumps(frame.to_dict())),
}


def run(setup: Setup) -> Iterator[Row]:
    require_extra()
    if setup.on_gpu and not find_spec("PyNvVideoCodec"):
        raise SetupError("the peer is PyNvVideoCodec; in the clone, run pip install '.[bench]'")
    with TemporaryDirectory(prefix="ssdserve-video-") as folder:
        clip = Path(folder) / "camera.mp4"
        write_clip(clip, setup.camera, round(_MOST_SPEED * (setup.seconds + 8)))
        yield from rows(clip, setup)


def rows(clip: Path, setup: Setup) -> Iterator[Row]:
    seconds, sources = setup.seconds / 2, SOURCES if setup.on_gpu else cpu_limit()
    decoder, name = (on_nvdec, "PyNvVideoCodec") if setup.on_gpu else (_on_cpu, "PyAV")
    tried = _PEER_THREADS if setup.on_gpu else (sources,)
    peer, threads = max((decoding_alone(decoder, clip, n, seconds), n) for n in tried)
    name = f"{name} decoding alone, {threads} threads"
    with Detector(setup.model, use_gpu=setup.use_gpu) as detector:
        for case, (settings, use) in CASES.items():
            with detect_video(detector, [clip] * sources, **settings) as frames:
                ours, note = detecting(frames, seconds, use)
            yield Row(
                f"{sources} sources of 1080p H.264, {case}", "frames/s", ours, name, peer, note
            )


def write_clip(path: Path, photos: Sequence[Path], frames: int) -> None:
    """Slow pans over a few photos, encoded as a camera would, and repeated."""
    import av

    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "bf": "0", "g": str(_SCENE_FRAMES)}
        stream = container.add_stream("libx264", _RATE, options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.bit_rate = 1920, 1080, _BITS_A_SECOND
        packets = []
        for photo in photos[:_SCENES]:
            scene = PIL.Image.open(photo).convert("RGB").resize((1920 + 4 * _SCENE_FRAMES, 1080))
            for left in range(0, 4 * _SCENE_FRAMES, 4):
                view = scene.crop((left, 0, left + 1920, 1080))
                packets += stream.encode(av.VideoFrame.from_image(view))
        packets += stream.encode(None)
        for index in range(frames):
            packet = packets[index % len(packets)]
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base, copy.is_keyframe = (
                stream,
                packet.time_base,
                packet.is_keyframe,
            )
            copy.pts = copy.dts = index
            container.mux(copy)


def detecting(
    frames: "VideoRun", seconds: float, use: Callable[[Frame], object]
) -> tuple[float, str]:
    """Frames a second once every source is running, and a note of what they cost."""
    silent = {camera.name for camera in frames.cameras}
    settled = math.inf
    for frame in frames:
        silent.discard(frame.source)
        if not silent:
            settled = min(settled, time.perf_counter() + _SETTLING_SECONDS)
        if time.perf_counter() > settled:
            break
    begin, cpu, count, boxes = time.perf_counter(), time.process_time(), 0, 0
    for frame in frames:
        use(frame)
        count, boxes = count + 1, boxes + len(frame.track_ids)  # which raises a frame's error
        if (elapsed := time.perf_counter() - begin) > seconds:
            cost = (time.process_time() - cpu) / count
            return (
                count / elapsed,
                f"{boxes / count:.1f} boxes and {cost * 1e6:,.0f} µs of CPU a frame",
            )
    raise SetupError("the clip ended before the measurement")


def on_nvdec(clip: Path) -> Iterator[int]:
    """Each packet's number of frames, decoded into device memory on a stream of their own."""
    import cupy
    import PyNvVideoCodec as nvc

    cupy.cuda.runtime.setDevice(0)
    stream, demuxer = cupy.cuda.Stream(non_blocking=True), nvc.CreateDemuxer(str(clip))
    decoder = nvc.CreateDecoder(
        codec=demuxer.GetNvCodecId(),
        cudacontext=cupy.cuda.driver.ctxGetCurrent(),
        cudastream=stream.ptr,
        usedevicememory=True,
    )
    try:
        for packet in demuxer:
            yield len(decoder.Decode(packet))
    finally:
        del decoder  # before its stream


def _on_cpu(clip: Path) -> Iterator[int]:
    import av

    with av.open(clip) as container:
        container.streams.video[0].thread_count = 1
        yield from (len(packet.decode()) for packet in container.demux())


def decoding_alone(
    decoder: Callable[[Path], Iterator[int]], clip: Path, threads: int, seconds: float
) -> float:
    """Frames a second, once every thread has had its first."""
    started = threading.Barrier(threads)

    def rate(_: int) -> float:
        packets = decoder(clip)
        try:
            any(packets)
        finally:
            started.wait()
        begin, count = time.perf_counter() + _SETTLING_SECONDS, 0
        for frames in packets:
            if (elapsed := time.perf_counter() - begin) > seconds:
                return count / seconds
            count += frames if elapsed > 0 else 0
        raise SetupError("one of the peer's decoders ended before the measurement")

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(rate, range(threads)))
