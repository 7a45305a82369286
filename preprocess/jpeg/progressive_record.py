"""The struct that describes one progressive JPEG to the kernels."""

from ssdserve.gpu.structs import CStruct
from ssdserve.preprocess.descriptors import PICTURE

MAX_SCANS = 64
# A warp walks a scan from end to end, so this bounds how long any file can keep one busy.
MAX_SCAN_BYTES = 4 << 20

SCAN = CStruct(
    "Scan",
    start="u4",  # of its entropy-coded data in the file
    end="u4",  # the marker after that
    table_at="3u4",  # component: its Huffman table's 16 counts in the file; 0 if it needs none
    blocks="i4",
    interval_blocks="i4",  # from one restart to the next; all of them if there is none
    # In the image's scratch: an int a block, an int an interval, then the destuffed data.
    scratch_at="u4",
    members="u1",  # its components, a bit each
    first="u1",  # of its band of coefficients, in zig-zag order
    last="u1",
    shift="u1",  # the lowest bit of them that it codes
    refines="u1",  # that bit is the only one: earlier scans coded the higher ones
)

# Arrays of 3 are by component; unused entries are 0.
PROGRESSIVE_JPEG = CStruct(
    "ProgressiveJpeg",
    picture=f"{PICTURE.size // 8}u8",  # a Picture whose planes are offsets in the scratch
    scratch_bytes="u4",  # the planes, a 64-bit mask a block, a ScanState a scan, the scans' own
    blocks="i4",  # of all components, each rounded up to whole groups
    columns="3i4",  # of blocks, without those that only pad an MCU
    rows="3i4",
    across="3i4",  # blocks in one MCU of a scan that has several components
    down="3i4",
    mcu_columns="i4",  # of such a scan
    quantiser_at="3u4",  # the byte that names it in the file
    scan_count="i4",
    scans=(SCAN, MAX_SCANS),
)

PROGRESSIVE_CONSTANTS = {
    "MAX_SCANS": MAX_SCANS,
    "MAX_SCAN_BYTES": MAX_SCAN_BYTES,
    "SCAN_STATE_BYTES": 7376,
    "SCAN_READ_AHEAD": 512,  # bytes that the kernels may load, and not use, after a scan
}
