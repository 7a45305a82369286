"""Small generated videos."""

import io
from functools import partial

import av
import numpy as np
import PIL.Image

import ssdserve

detect_video = partial(ssdserve.detect_video, keep_pixels=True)

# Red's and blue's shares of luma, from the ITU's recommendations, by their codes in H.273.
MATRICES = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 9: (0.2627, 0.0593)}


def patches(seed=0, size=(192, 144)):
    """Coloured patches, in which the tiny model finds something."""
    colours = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return np.asarray(PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.NEAREST))


def jpeg(pixels):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "JPEG", quality=90)
    return file.getvalue()


def yuv(pixels, matrix=5, full=False):
    """uint8 [3, height, width]"""
    red, blue = MATRICES[matrix]
    luma = pixels @ [red, 1 - red - blue, blue]
    u, v = (pixels[..., 2] - luma) / (2 - 2 * blue), (pixels[..., 0] - luma) / (2 - 2 * red)
    if not full:
        luma, u, v = 16 + luma * 219 / 255, u * 224 / 255, v * 224 / 255
    return np.clip(np.round([luma, u + 128, v + 128]), 0, 255).astype(np.uint8)


def write(
    path,
    pictures,
    codec="libx264",
    rate=10,
    matrix=5,
    full=False,
    layout="yuv420p",
    rotation=None,
    title=None,
    encoding=None,
    pixel_aspect=None,
    **opening,
):
    with av.open(str(path), "w", **opening) as container:
        stream = add_stream(container, pictures[0], codec, rate, layout, **encoding or {})
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 2 if full else 1
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if rotation:
            stream.set_display_rotation(*rotation)
        if title:
            container.metadata["title"] = title
        for pixels in pictures:
            frame = av.VideoFrame.from_ndarray(yuv(pixels, matrix, full), "yuv444p")
            frame.colorspace, frame.color_range = matrix, 2 if full else 1
            container.mux(stream.encode(frame.reformat(format=layout, interpolation="AREA")))
        container.mux(stream.encode(None))
    return path


def add_stream(container, first, codec="libx264", rate=10, layout="yuv420p", **options):
    quality = {
        "libx264": {"preset": "veryfast", "qp": "4"},
        "libvpx-vp9": {"crf": "2", "deadline": "realtime"},
        "libsvtav1": {"preset": "12", "crf": "4", "svtav1-params": "lp=1"},
        "libx265": {"preset": "ultrafast", "x265-params": "qp=4:log-level=none:pools=none"},
    }
    stream = container.add_stream(
        codec, rate, quality.get(codec, {"qmin": "2", "qmax": "2"}) | options
    )
    stream.codec_context.height, stream.codec_context.width = first.shape[:2]
    stream.codec_context.pix_fmt, stream.codec_context.thread_count = layout, 1
    return stream


def difference(first, second):
    """Mean, in levels."""
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()
