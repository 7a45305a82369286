"""What follows from a JPEG's frame and scan headers: its planes, MCUs and restart intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from struct import Struct

from ssdserve.preprocess.descriptors import Layout
from ssdserve.preprocess.jpeg.record import CHUNK_BLOCKS, GROUP_BLOCKS, GROUP_PIXELS, scratch_bytes

_MAX_SIDE = 65500  # libjpeg's limits
_MAX_MCU_BLOCKS = 10
# Jpeg from work[1] on, with its Picture spelt out.
_SHARED_PART = Struct("<9i 3Q 6i 6B 2x 25i 4x")


# A table's slot is its number, with one of these for other tables than DC's.
AC, QUANTISER = 0x10, 0x100
NO_TABLE = -1


@dataclass(frozen=True, slots=True)
class Scan:
    members: tuple[int, ...]  # its components
    components: int  # the same, a bit each
    # Picks each of three components' DC table, AC table and quantiser by slot, or NO_TABLE's value.
    find_tables: Callable[[dict[int, int]], tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Geometry:
    record: bytes  # the end of a Jpeg
    scratch_bytes: int  # but for the tiles'


@lru_cache(maxsize=4096)
def scan_of(frame: bytes, header: bytes) -> Scan | None:
    """From the payloads of SOF and SOS. None if malformed or out of the frame's order."""
    if len(header) < 6 or len(header) != 4 + 2 * header[0]:
        return None
    known, named = frame[6::3], header[1:-3:2]
    # Place tells components apart where a camera has given them all one id.
    members = list(range(len(known))) if named == known else [known.find(id_) for id_ in named]
    if -1 in members or members != sorted(set(members)):
        return None
    slots = [NO_TABLE] * 9
    for member, numbers in zip(members, header[2:-3:2], strict=True):
        quantiser = frame[8 + 3 * member]
        slots[3 * member : 3 * member + 3] = numbers >> 4, AC | numbers & 15, QUANTISER | quantiser
    return Scan(tuple(members), sum(1 << member for member in members), itemgetter(*slots))


@lru_cache(maxsize=4096)
def geometry_of(
    frame: bytes, scans: tuple[tuple[bytes, int], ...], stored_as_rgb: bool
) -> Geometry | None:
    """`scans` holds each SOS payload and restart interval. None if libjpeg refuses the sampling."""
    height, width, count = frame[1] << 8 | frame[2], frame[3] << 8 | frame[4], frame[5]
    factors = [(byte >> 4, byte & 15) for byte in frame[7::3]]
    most_x, most_y = max(h for h, _ in factors), max(v for _, v in factors)
    if not (0 < width <= _MAX_SIDE and 0 < height <= _MAX_SIDE and most_x <= 4 and most_y <= 4):
        return None
    if any(not h or not v or most_x % h or most_y % v for h, v in factors):
        return None
    absent = [0] * (3 - count)
    step_x = [most_x // h for h, _ in factors] + absent
    step_y = [most_y // v for _, v in factors] + absent

    intervals, mcus, columns, mcu_blocks, interval_mcus, order = ([0, 0, 0] for _ in range(6))
    groups, pitch, home, across, down = ([0, 0, 0] for _ in range(5))
    for scan, (header, restart_interval) in enumerate(scans):
        described = scan_of(frame, header)
        members = described.members if described else ()
        for member in members:
            # Alone in a scan, a component has one block an MCU, whatever its factors.
            h, v = factors[member] if len(members) > 1 else (1, 1)
            columns[scan] = -(-width // (8 * h * step_x[member]))
            mcus[scan] = columns[scan] * -(-height // (8 * v * step_y[member]))
            home[member], across[member], down[member] = scan, h, v
            pitch[member] = 8 * h * columns[scan]
            groups[member] = -(-mcus[scan] * h * v // GROUP_BLOCKS)
            order[scan] |= member * (4 ** (h * v) // 3) << 2 * mcu_blocks[scan]
            mcu_blocks[scan] += h * v
        if mcu_blocks[scan] > _MAX_MCU_BLOCKS:
            return None
        interval_mcus[scan] = min(restart_interval or mcus[scan], mcus[scan])
        intervals[scan] = -(-mcus[scan] // interval_mcus[scan])

    colour = Layout.RGB_PLANES if stored_as_rgb else Layout.YCBCR_PLANES
    planes = 0, groups[0] * GROUP_PIXELS, (groups[0] + groups[1]) * GROUP_PIXELS
    chunks = [-(-each * GROUP_BLOCKS // CHUNK_BLOCKS) for each in groups]
    record = _SHARED_PART.pack(
        *(*intervals, *groups, *chunks),
        *(*planes, *pitch, width, height, Layout.GREY if count == 1 else colour, *step_x, *step_y),
        *(len(scans), *mcus, *columns, *mcu_blocks, *interval_mcus, *order),
        *(*home, *across, *down),
    )
    return Geometry(record, scratch_bytes(sum(intervals), sum(groups)))
