"""Seeded damage to JPEG files."""

import re

from tests.preprocess.jpeg.harness import without_huffman_tables
from tests.preprocess.jpeg.progressive_writer import written_progressive
from tests.preprocess.jpeg.writer import written
from tests.support.image_files import picture, saved

_TELLING_BYTES = [0x00, 0x01, 0x11, 0x22, 0x7F, 0x80, 0xC0, 0xC4, 0xD0, 0xD1, 0xD9, 0xDA, 0xFF]


def originals():
    """Small files of every kind that the kernels take; the first is several tiles long."""
    image, one = picture(72, 56), (1, 1)
    return [
        saved(picture(240, 160), quality=98, subsampling="4:4:4"),
        saved(image),
        saved(image, subsampling="4:2:2", optimize=True),
        saved(image, quality=95, restart_marker_blocks=2),
        saved(image.convert("L"), quality=30),
        saved(image, keep_rgb=True),
        saved(picture(8, 8).resize((1, 1)).resize((400, 304))),
        without_huffman_tables(saved(image, restart_marker_rows=1)),
        written(1, (40, 30), [(2, 2), one, one], scans=[[0], [1], [2]]),
        written(2, (50, 20), [(4, 1), one, one], restart=1, fill=2),
        written(3, (30, 40), [(1, 2), one, one], scans=[[0], [1, 2]], restart=3),
    ]


def progressive_originals():
    image, one = picture(72, 56), (1, 1)
    return [
        saved(picture(120, 112), progressive=True, quality=95, subsampling="4:4:4"),
        saved(image, progressive=True),
        saved(image, progressive=True, subsampling="4:2:2", restart_marker_blocks=3),
        saved(image.convert("L"), progressive=True, quality=30),
        saved(picture(8, 8).resize((1, 1)).resize((200, 152)), progressive=True),
        written_progressive(1, (40, 30), [(2, 2), one, one]),
        written_progressive(2, (50, 20), [(4, 1), one, one], restarts=[0, 1, 5], fill=2),
        written_progressive(3, (60, 50), [one], density=0.02),
    ]


def mutated(rng, original):
    data = bytearray(original)
    frame = max(data.find(bytes([0xFF, code])) for code in (0xC0, 0xC1, 0xC2))
    scan = data.index(b"\xff\xda")
    # Any scan's header, or the end of the table before it.
    header = rng.choice([found.start() for found in re.finditer(b"\xff\xda", data)])
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        # The few bytes of the frame and scan headers decide the most, so they get their own share.
        low, high = rng.choice(
            [(2, scan), (frame, frame + 19), (header - 4, header + 14), *[(scan, len(data))] * 3]
        )
        at = min(rng.randint(low, max(low, high)), len(data) - 1)
        length = rng.choice([1, 1, 2, 16, 300])
        match rng.randrange(12):
            case 0 | 1 | 2 | 3:
                data[at] ^= 1 << rng.randrange(8)
            case 4 | 5:
                data[at] = rng.choice(_TELLING_BYTES)
            case 6:
                data[at : at + length] = rng.randbytes(length)
            case 7:
                data[at:at] = bytes([rng.choice(_TELLING_BYTES)]) * length
            case 8:
                data[at:at] = bytes([0xFF, rng.choice(_TELLING_BYTES)])
            case 9:
                del data[max(at, 3) : at + length]
            case 10:
                source = rng.randrange(len(data))
                data[at:at] = data[source : source + length]
            case _:
                data[max(at, 3) :] = rng.choice([b"", b"\xff\xd9"])
    return bytes(data)
