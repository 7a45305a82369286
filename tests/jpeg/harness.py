"""Runs files through the parser and the kernels, and compares them with Pillow."""

import cupy
import numpy as np

from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.decoder import decode
from ssdserve.preprocess.jpeg.header import JPEG, parse_header
from ssdserve.preprocess.rgb import to_rgb
from ssdserve.workspace import Workspace
from tests.support.image_files import pillow_pixels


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


def kernel_pixels(files, dirt=b"\xa5"):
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
    memory = cupy.asarray(np.frombuffer(dirt * ((promised + rgb_bytes) // len(dirt) + 1), np.uint8))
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
    declined = [name for name, pixels in results.items() if pixels is None]
    assert not declined, f"did not take the kernels: {declined}"
    wrong = [key for key in files if not np.array_equal(results[key], pillow_pixels(files[key]))]
    assert not wrong, f"differ from Pillow: {wrong}"


def without_huffman_tables(data):
    """A Motion-JPEG frame, from a file that Pillow saved with the standard's tables."""
    while (start := data.find(b"\xff\xc4")) >= 0:
        data = data[:start] + data[start + 2 + int.from_bytes(data[start + 2 : start + 4]) :]
    return data
