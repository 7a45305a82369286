"""32 sources of 1080p H.264 through `detect_video`, beside PyNvVideoCodec decoding them alone."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import PIL.Image

from ssdserve.errors import SetupError
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.server.detector import Detector
from ssdserve.video.frames import Frame
from ssdserve.video.pipeline import detect_video, require_extra

SOURCES = 32
_PEER_THREADS = (14, SOURCES)  # it gets the better of the two
_RATE, _BITS_A_SECOND, _SCENES, _SCENE_FRAMES = 30, 4_000_000, 4, 30
_MOST_SPEED = 500  # frames a second of one source, which the clip must outlast
_SETTLING_SECONDS = 0.3


def run(setup: Setup) -> Iterator[Row]:
    require_extra()
    if not find_spec("PyNvVideoCodec"):
        raise SetupError("the peer is PyNvVideoCodec: pip install 'ssdserve[bench]'")
    with TemporaryDirectory(prefix="ssdserve-video-") as folder:
        clip = Path(folder) / "camera.mp4"
        write_clip(clip, setup.camera, round(_MOST_SPEED * (setup.seconds + 8)))
        yield from rows(clip, setup.model, setup.seconds / 2)


def rows(clip: Path, model: Path, seconds: float) -> Iterator[Row]:
    peer, threads = max((decoding_alone(clip, n, seconds), n) for n in _PEER_THREADS)
    name = f"PyNvVideoCodec decoding alone, {threads} threads"
    cases: dict[str, tuple[bool, Callable[[Frame], object]]] = {
        "boxes": (False, lambda frame: frame.result.boxes),
        "tracked": (True, lambda frame: frame.track_ids),
        "tracked, as JSON Lines": (True, lambda frame: json.dumps(frame.to_dict())),
    }
    with Detector(model, use_gpu="yes") as detector:
        for case, (track, use) in cases.items():
            ours = detecting(detector, clip, seconds, track, use)
            yield Row(f"{SOURCES} sources of 1080p H.264, {case}", "frames/s", ours, name, peer)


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
    detector: Detector, clip: Path, seconds: float, track: bool, use: Callable[[Frame], object]
) -> float:
    """Frames a second, once every source is running."""
    started: set[str] = set()
    begin, count = float("inf"), 0
    with closing(detect_video(detector, [clip] * SOURCES, track=track)) as frames:
        for frame in frames:
            if frame.error is not None:
                raise frame.error
            use(frame)
            now = time.perf_counter()
            started.add(frame.source)
            if len(started) == SOURCES:
                begin = min(begin, now + _SETTLING_SECONDS)
            count += now > begin
            if now > begin + seconds:
                return count / (now - begin)
    raise SetupError("the clip ended before the measurement")


def decoding_alone(clip: Path, threads: int, seconds: float) -> float:
    """Frames a second into device memory, with a stream for each thread."""
    import cupy
    import PyNvVideoCodec as nvc

    counts, done = [0] * threads, threading.Event()

    def decode(index: int) -> None:
        cupy.cuda.runtime.setDevice(0)
        stream, demuxer = cupy.cuda.Stream(non_blocking=True), nvc.CreateDemuxer(str(clip))
        decoder = nvc.CreateDecoder(
            codec=demuxer.GetNvCodecId(),
            cudacontext=cupy.cuda.driver.ctxGetCurrent(),
            cudastream=stream.ptr,
            usedevicememory=True,
        )
        for packet in demuxer:
            counts[index] += len(decoder.Decode(packet))
            if done.is_set():
                break
        del decoder  # before its stream

    workers = [threading.Thread(target=decode, args=(index,)) for index in range(threads)]
    for worker in workers:
        worker.start()
    while not all(counts) and all(worker.is_alive() for worker in workers):
        time.sleep(0.01)
    time.sleep(_SETTLING_SECONDS)
    before, begin = sum(counts), time.perf_counter()
    time.sleep(seconds)
    rate = (sum(counts) - before) / (time.perf_counter() - begin)
    whole = all(worker.is_alive() for worker in workers)
    done.set()
    for worker in workers:
        worker.join()
    if not whole:
        raise SetupError("one of the peer's decoders ended before the measurement")
    return rate
