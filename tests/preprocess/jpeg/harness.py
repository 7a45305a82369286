"""Runs files through the parser and the kernels, and compares them with Pillow."""

from math import prod

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.workspace import ALIGNMENT, Workspace
from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.driver import decode_jpegs
from ssdserve.preprocess.jpeg.header import RECORDS, parse_header
from ssdserve.preprocess.network_input.rgb import to_rgb
from ssdserve.system.free_list import aligned
from tests.support.image_files import pillow_pixels


class ScatteredWorkspace(Workspace):
    """Each piece is an allocation of its own, full of `dirt`, so that compute-sanitizer and the
    emulator see a kernel leave it."""

    def __init__(self, dirt):
        super().__init__(cupy.empty(1, np.uint8), staging_bytes=4 << 20)
        self.dirt, self.pieces = dirt, []

    def take(self, size):
        size = max(int(size), 1)
        self.used += aligned(size, ALIGNMENT)
        return self.holding((self.dirt * (size // len(self.dirt) + 1))[:size])

    def holding(self, data):
        self.pieces.append(cupy.cuda.Memory(len(data)))
        address, source = self.pieces[-1].ptr, np.frombuffer(data, np.uint8)
        runtime.memcpy(address, source.ctypes.data, len(data), runtime.memcpyHostToDevice)
        runtime.deviceSynchronize()
        return address


def upload_files(files, workspace):
    """Their addresses. End markers follow each, so a kernel that read on would find a cut file
    whole."""
    pieces = [data + (b"\xff\xd9" * 16)[: 16 + -len(data) % 16] for data in files]
    offsets = np.cumsum([0, *map(len, pieces[:-1])], dtype=np.uint64)
    return offsets + workspace.holding(b"".join(pieces))


def read_back(pictures):
    """In one copy, because each waits its turn on a card that other tests are using."""
    addresses = pictures["plane"][:, 0].tolist()
    shapes = [(int(picture["height"]), int(picture["width"]), 3) for picture in pictures]
    host = np.empty(addresses[-1] - addresses[0] + prod(shapes[-1]), np.uint8)
    runtime.memcpy(host.ctypes.data, addresses[0], host.nbytes, runtime.memcpyDeviceToHost)
    return [
        host[address - addresses[0] :][: prod(shape)].reshape(shape)
        for address, shape in zip(addresses, shapes, strict=True)
    ]


def kernel_pixels(files, dirt=b"\xa5"):
    """For each file its RGB pixels, or None if the parser or the kernels decline it."""
    headers = {index: parse_header(data, Limits(), RECORDS) for index, data in enumerate(files)}
    results = {}
    for kind in RECORDS:
        if alike := {index: each for index, each in headers.items() if each and each.kind == kind}:
            results |= _pixels_of_kind(kind, files, alike, dirt)
    return [results.get(index) for index in range(len(files))]


def _pixels_of_kind(kind, files, headers, dirt):
    workspace, stream = ScatteredWorkspace(dirt), cupy.cuda.Stream(non_blocking=True)
    addresses = upload_files([files[index] for index in headers], workspace)
    records = b"".join(header.record for header in headers.values())
    decoded = decode_jpegs(kind, records, addresses, workspace, stream)
    assert workspace.used <= sum(header.scratch_bytes for header in headers.values())
    pictures = to_rgb(decoded.pictures, workspace, stream)
    stream.synchronize()
    results = zip(headers, decoded.flags, read_back(pictures), strict=True)
    return {index: pixels for index, flag, pixels in results if not flag}


def assert_exact(files):
    """Every file of {name: bytes} takes the kernels, in one batch, and gives Pillow's pixels."""
    results = dict(zip(files, kernel_pixels(list(files.values())), strict=True))
    declined = [name for name, pixels in results.items() if pixels is None]
    assert not declined, f"did not take the kernels: {declined}"
    wrong = [key for key in files if not np.array_equal(results[key], pillow_pixels(files[key]))]
    assert not wrong, f"differ from Pillow: {wrong}"


def without_huffman_tables(data):
    """A Motion-JPEG frame, from a file that Pillow saved with the standard's tables."""
    while (start := data.find(b"\xff\xc4")) >= 0:
        data = data[:start] + data[start + 2 + int.from_bytes(data[start + 2 : start + 4]) :]
    return data
