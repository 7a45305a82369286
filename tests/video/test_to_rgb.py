"""The kernel that converts NVDEC's frames, against FFmpeg's conversion at its most exact."""

from itertools import product
from types import SimpleNamespace

import av
import numpy as np
import PIL.Image
import pytest
from av.video.reformatter import Interpolation

from ssdserve.video.pictures.display import UPRIGHT, Display, Turn
from ssdserve.video.pictures.nvdec import NvdecFrame, to_rgb
from tests.video.clips import yuv

pytestmark = pytest.mark.kernels

EXACT = Interpolation.POINT | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def decoded(layout, size=(38, 22), matrix=1, full=False, turn=UPRIGHT, aspect=1):
    """A frame as NVDEC gives it, and FFmpeg's RGB of the same samples with chroma repeated."""
    import cupy

    width, height = size
    across, down = (1, 1) if "444" in layout else (2, 1) if layout in ("nv16", "p210le") else (2, 2)
    y, u, v = yuv(np.random.default_rng(0).integers(0, 256, (height, width, 3)), 1, full)
    u, v = u[::down, ::across], v[::down, ::across]
    planes = [y, u, v] if across == 1 else [y, np.dstack([u, v]).reshape(len(u), -1)]
    if layout.endswith("le"):
        planes = [plane.astype("<u2") << 8 | 0x40 for plane in planes]
    arrays = [cupy.asarray(np.pad(plane, [(0, 0), (0, 6)])) for plane in planes]
    frame = SimpleNamespace(
        width=width,
        height=height,
        sw_format=av.VideoFormat(layout),
        colorspace=matrix,
        color_range=2 if full else 1,
        arrays=arrays,
        planes=[SimpleNamespace(buffer_ptr=a.data.ptr, line_size=a.strides[0]) for a in arrays],
    )
    chroma = [c.repeat(down, 0).repeat(across, 1)[:height, :width] for c in (u, v)]
    whole = av.VideoFrame.from_ndarray(np.stack([y, *chroma]), "yuv444p")
    whole.colorspace, whole.color_range = frame.colorspace, frame.color_range
    reference = whole.to_ndarray(format="rgb24", interpolation=EXACT)
    return NvdecFrame.of(frame, size, Display(turn, aspect)), turn.of(reference)


def converted(*arguments, **settings):
    frame, reference = decoded(*arguments, **settings)
    return to_rgb([frame])[0].get().astype(int), reference


def test_many_frames_of_different_kinds_go_together():
    kinds = product(["nv12", "p010le"], [(38, 22), (64, 40), (6, 2)], [1, 5, 9], [False, True])
    frames, references = zip(*(decoded(*kind) for kind in kinds), strict=True)
    for rgb, reference in zip(to_rgb(frames), references, strict=True):
        np.testing.assert_allclose(rgb.get().astype(int), reference, atol=1)


@pytest.mark.parametrize("width", [76, 52])
def test_stretching_is_pillows_bicubic(width):
    ours, stored = converted("yuv444p", aspect=width / 38)
    reference = PIL.Image.fromarray(stored).resize((width, 22), PIL.Image.Resampling.BICUBIC)
    inside = np.s_[:, 3:-3]  # Pillow drops the taps beyond an edge, and we repeat the edge
    np.testing.assert_allclose(ours[inside], np.asarray(reference)[inside], atol=2)
    np.testing.assert_allclose(ours, reference, atol=24)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("matrix", [1, 2, 4, 5, 6, 7, 9])
def test_every_matrix_and_range(matrix, full):
    np.testing.assert_allclose(*converted("nv12", matrix=matrix, full=full), atol=1)


@pytest.mark.parametrize("layout", ["nv16", "yuv444p", "p010le", "p210le", "yuv444p16le"])
def test_every_kind_of_layout(layout):
    np.testing.assert_allclose(*converted(layout), atol=1)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (37, 36)])
@pytest.mark.parametrize("turn", [Turn(*flags) for flags in product([False, True], repeat=3)])
def test_every_turn_of_odd_sizes(turn, size):
    np.testing.assert_allclose(*converted("nv12", size, turn=turn), atol=1)
