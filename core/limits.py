"""What a server accepts. Past a limit it refuses before spending the memory."""

from dataclasses import dataclass

from ssdserve.errors import DetectError, ErrorCode

MIB = 1 << 20
ENVELOPE_BYTES = MIB  # of ids, options and framing; a request's limit counts only its images
MOST_OPTIONS_BYTES = MIB  # of the different sets of options in one request, as sent


@dataclass(frozen=True)
class Limits:
    max_image_bytes: int = 100 * MIB
    max_request_bytes: int = 128 * MIB
    max_request_images: int = 256
    max_pixels: int = 128_000_000
    max_detections: int = 1000
    max_crops: int = 65  # network inputs an image: regions, or tiles plus the whole frame
    max_jpeg_segments: int = 4096
    max_jpeg_scans: int = 64
    # Work accepted and not yet answered, in each front end.
    max_queued_images: int = 512
    max_queued_bytes: int = 256 * MIB
    max_reply_bytes: int = 128 * MIB  # as `check_reply_bytes` counts them


_LONGEST_SIDE = 65_535
_JSON_BYTES_A_ROW_BYTE = 3


def check_pixels(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.max_pixels:
        raise DetectError(
            ErrorCode.TOO_LARGE,
            f"the image is {width}×{height}, over the limit of {limits.max_pixels:,} pixels "
            "(max_pixels)",
        )


def check_sides(width: int, height: int) -> None:
    """JPEG's own bound. Beyond it, what is spent on each row outweighs the pixels."""
    if max(width, height) > _LONGEST_SIDE:
        message = f"the image is {width}×{height}; a side may be {_LONGEST_SIDE:,} at most"
        raise DetectError(ErrorCode.TOO_LARGE, message)


def check_bytes(size: int, limits: Limits) -> None:
    if size > limits.max_image_bytes:
        message = f"the image has {size:,} bytes; the limit is {limits.max_image_bytes:,}"
        raise DetectError(ErrorCode.TOO_LARGE, message)


def check_reply_bytes(detections: int, row_bytes: int, names_bytes: int, limits: Limits) -> None:
    """Counts about what the reply would take as JSON, its largest form, before it is written.
    `names_bytes` is for all the detections' region and zone names."""
    if detections * row_bytes * _JSON_BYTES_A_ROW_BYTE + names_bytes > limits.max_reply_bytes:
        raise DetectError(
            ErrorCode.TOO_LARGE,
            f"a reply with these {detections:,} detections would be over the limit of "
            f"{limits.max_reply_bytes:,} bytes (max_reply_bytes); raise min_score, lower "
            "max_detections, shorten the zones' names or send fewer images",
        )
