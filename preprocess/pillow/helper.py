"""The helper process that decodes files for a front end. It has a GIL of its own, and if it
crashes only one image fails. Files and pixels pass through shared memory.

An AVIF's frames may be of any size and number, whatever its container says: libavif decodes them
and scales them down, so a kilobyte can cost gigabytes. It takes no limit through Pillow, so an AVIF
gets only the memory and time that its stated size needs.
"""

import mmap
import os
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import AvifImagePlugin

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.limits import MIB, Limits
from ssdserve.preprocess.pillow.decode import decode_on_host, probe
from ssdserve.preprocess.pillow.image import HostImage
from ssdserve.preprocess.pillow.sniff import Format, format_of
from ssdserve.system.child_process import follow_parent

# An order is the file's offset and size, the most pixels that may take its place, and
# `allow_partial`. If a descriptor comes with it, the offset is in that memory.
Order = tuple[int, int, int, bool]
# An answer is a DetectError, or the width and height. With them come the orientation and whether
# the image is partial, or None if it has more pixels than the order allowed.
Answer = tuple[int, int, tuple[int, bool] | None]

MESSAGE_BYTES = 2048  # at most, so that one read gets a whole message
AVIF_BYTES_A_PIXEL = 64  # like the rest of its allowance, over twice what 12-bit 4:4:4 takes

_AVIF_SPARE_BYTES, _AVIF_THREADS = 32 * MIB, 4
_AVIF_SPARE_SECONDS, _AVIF_SECONDS_A_UNIT = 2, 1e-6  # a unit is a pixel, or a byte of the file
_NICENESS = 5  # so that helpers on every core do not delay the threads that feed them


def _answer(memory: mmap.mmap, order: Order, limits: Limits) -> Answer | DetectError:
    offset, size, most_pixels, allow_partial = order
    data = memory[offset : offset + size]
    try:
        try:
            image = _decode(data, _within(limits, most_pixels), allow_partial)
        except DetectError as error:
            if error.code != ErrorCode.TOO_LARGE or most_pixels >= limits.max_pixels:
                raise
            return *probe(data, limits), None
    except DetectError as error:
        return DetectError(error.code, error.message[: MESSAGE_BYTES // 5])
    np.ndarray(image.pixels.shape, np.uint8, memory, offset)[:] = image.pixels
    height, width, _ = image.pixels.shape
    return width, height, (image.orientation, image.partial)


@lru_cache(maxsize=4)
def _within(limits: Limits, most_pixels: int) -> Limits:
    return replace(limits, max_pixels=min(limits.max_pixels, most_pixels))


def _decode(data: bytes, limits: Limits, allow_partial: bool) -> HostImage:
    if format_of(data) is not Format.AVIF:
        return decode_on_host(data, limits, allow_partial)
    width, height = probe(data, limits)
    with _avif_allowance(width * height, len(data)):
        return decode_on_host(data, limits, allow_partial)


@contextmanager
def _avif_allowance(pixels: int, size: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        most = mapped + _AVIF_SPARE_BYTES + AVIF_BYTES_A_PIXEL * pixels + 4 * size
        resource.setrlimit(resource.RLIMIT_AS, (most if soft < 0 else min(most, soft), hard))
    cpu_seconds = _AVIF_SPARE_SECONDS + _AVIF_SECONDS_A_UNIT * (pixels + size)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _serve(channel: socket.socket, arena: mmap.mmap, limits: Limits) -> None:
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, MESSAGE_BYTES, 1)
        if not message:
            return
        memory = arena
        for descriptor in descriptors:
            memory = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        answer = _answer(memory, pickle.loads(message), limits)
        del memory
        channel.sendall(pickle.dumps(answer))


if __name__ == "__main__":
    _parent, _channel, _arena, *_limits = map(int, sys.argv[1:])
    follow_parent(_parent)
    os.nice(_NICENESS)
    AvifImagePlugin.DEFAULT_MAX_THREADS = _AVIF_THREADS
    with suppress(ConnectionError):  # the parent has gone
        _serve(socket.socket(fileno=_channel), mmap.mmap(_arena, 0), Limits(*_limits))
    os._exit(0)
