"""What a server accepts. Past a limit it refuses before spending the memory."""

from dataclasses import dataclass

MIB = 1 << 20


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
