"""The structs by which the preprocessing stages describe a batch to each other."""

from enum import IntEnum

from ssdserve.gpu.structs import CStruct


class Layout(IntEnum):
    RGB = 0  # plane 0, interleaved; plane 2 is null, or the table of sampled_rows.py
    BGR = 1  # likewise
    GREY = 2  # plane 0
    NV12 = 3  # plane 0 is luma, plane 1 interleaved chroma; BT.601 limited range
    YCBCR_PLANES = 4  # a JPEG's three components, not yet upsampled
    RGB_PLANES = 5  # the same, of a JPEG stored as RGB
    RGBX = 6  # as RGB, with a fourth byte that is not read


LAYOUT_CONSTANTS = {f"LAYOUT_{layout.name}": layout.value for layout in Layout}

# A decoded image on the device, as stored (before EXIF orientation). picture.cuh reads it.
PICTURE = CStruct(
    "Picture",
    plane="3u8",  # device addresses
    pitch="3i4",  # bytes from one row to the next
    width="i4",
    height="i4",
    layout="i4",
    step_x="3u1",  # of the *_PLANES layouts: image pixels a sample, in each plane
    step_y="3u1",
)

# One network input: cut the rectangle out of the stored picture, transpose, flip, then resize
# it, as an image of its own, into the target rectangle, which may overhang the input. The rest has
# the fill colour.
VIEW = CStruct(
    "View",
    picture="i4",  # index in the batch
    x="i4",
    y="i4",
    width="i4",
    height="i4",
    transpose="i4",
    flip_x="i4",
    flip_y="i4",
    target_x="i4",
    target_y="i4",
    target_width="i4",
    target_height="i4",
)
