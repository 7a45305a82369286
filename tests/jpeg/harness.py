"""Runs files through the parser and the kernels, and compares them with Pillow."""

import io

import cupy
import numpy as np
from PIL import Image

from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.decoder import decode
from ssdserve.preprocess.jpeg.header import JPEG, parse_header
from ssdserve.preprocess.rgb import to_rgb
from ssdserve.workspace import Workspace


def pillow_pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def upload_files(files, padding=b"\xff\xd9"):
    """The device array that holds the files, and their addresses. End markers follow each, so a
    kernel that reads on would find a cut file whole."""
    pieces = [data + (padding * 32)[: 16 + -len(data) % 16] for data in files]
    device = cupy.asarray(np.frombuffer(b"".join(pieces), np.uint8))
    offsets = np.cumsum([0, *map(len, pieces[:-1])], dtype=np.uint64)
    return device, offsets + device.data.ptr


def read_back(pictures, memory):
    """The pixels of RGB pictures that lie in `memory`."""
    starts = (pictures["plane"][:, 0] - memory.data.ptr).tolist()
    shapes = [(int(picture["height"]), int(picture["width"]), 3) for picture in pictures]
    ends = [start + int(np.prod(shape)) for start, shape in zip(starts, shapes, strict=True)]
    host = memory[starts[0] : ends[-1]].get()
    return [
        host[start - starts[0] : end - starts[0]].reshape(shape)
        for start, end, shape in zip(starts, ends, shapes, strict=True)
    ]


def kernel_pixels(files, dirt=0xA5):
    """One batch. For each file its RGB pixels, or None if the parser or the kernels decline it.

    The workspace is filled with `dirt`, and the decoder must keep within what the headers promise.
    """
    headers = [parse_header(data, Limits()) for data in files]
    taken = [index for index, header in enumerate(headers) if header]
    results = [None] * len(files)
    if not taken:
        return results
    headers = [headers[index] for index in taken]
    promised = sum(header.scratch_bytes for header in headers)
    rgb_bytes = sum(3 * header.width * header.height + 512 for header in headers) + 1024
    memory = cupy.full(promised + rgb_bytes, dirt, np.uint8)
    _device, addresses = upload_files([files[index] for index in taken])
    cupy.cuda.Device().synchronize()

    workspace, stream = Workspace(memory), cupy.cuda.Stream(non_blocking=True)
    records = np.frombuffer(b"".join(header.record for header in headers), JPEG.dtype)
    decoded = decode(records, addresses, workspace, stream)
    assert workspace.used <= promised
    pictures = to_rgb(decoded.pictures, workspace, stream)
    flags = workspace.download(decoded.flags, len(taken), np.dtype(np.int32), stream)
    stream.synchronize()
    for index, flag, pixels in zip(taken, flags, read_back(pictures, memory), strict=True):
        results[index] = None if flag else pixels
    return results


def assert_exact(files):
    """Every file of {name: bytes} takes the kernels, in one batch, and gives Pillow's pixels."""
    results = dict(zip(files, kernel_pixels(list(files.values())), strict=True))
    assert [name for name, pixels in results.items() if pixels is None] == []
    assert [
        name for name, data in files.items() if not np.array_equal(results[name], pillow_pixels(data))
    ] == []
