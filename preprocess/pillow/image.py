"""What every decoder on the host shares: its result and its refusals."""

from dataclasses import dataclass

import numpy as np

from ssdserve.errors import DetectError, ErrorCode


@dataclass(frozen=True, slots=True, eq=False)
class HostImage:
    pixels: np.ndarray  # uint8 [height, width, 3] as stored, contiguous, perhaps read-only
    orientation: int  # EXIF's 1 to 8, still to be applied
    partial: bool


def truncated(format_name: str, *, usable: bool) -> DetectError:
    advice = "; allow_partial detects in what there is" if usable else ", and none of it is usable"
    return DetectError(
        ErrorCode.TRUNCATED_IMAGE,
        f"the {format_name} is truncated (cut short, or missing some of its data){advice}",
    )


def corrupt(format_name: str, cause: object) -> DetectError:
    return DetectError(ErrorCode.CORRUPT_IMAGE, f"the {format_name} is corrupt: {cause}")
