"""The struct that describes one JPEG to the kernels, and the sizes of their scratch memory."""

from ssdserve.gpu.structs import CStruct
from ssdserve.preprocess.descriptors import PICTURE

# Arrays of 3 are by scan or by component, as marked; unused entries are 0.
JPEG = CStruct(
    "Jpeg",
    # What differs from one file to the next. Offsets count from the file's first byte.
    scan_start="3u4",  # scan: its entropy-coded data
    scan_end="3u4",  # scan: past the marker that ends it, or for the last one the file's end
    # Component, then Table. Of a Huffman table its 16 counts, or 0 or 1 for a default one; of a
    # quantiser the byte that names it.
    table_at="(3,3)u4",
    table_sets="i4",  # 1 for grey; 2 where the last two components share Huffman tables; else 3
    # What files of one size and sampling share, from work[1] on.
    work="(4,3)i4",  # a scan's tiles and restart intervals, a component's groups and chunks
    picture=f"{PICTURE.size // 8}u8",  # a Picture whose planes are offsets from the first
    scans="i4",
    mcus="3i4",  # scan
    mcu_columns="3i4",  # scan
    mcu_blocks="3i4",  # scan: blocks in one MCU
    interval_mcus="3i4",  # scan: MCUs from one restart to the next; all of them if there is none
    order="3u4",  # scan: the component of each block of an MCU, two bits each from the lowest
    scan_of="3i4",  # component
    across="3i4",  # component: its blocks in one MCU of its scan
    down="3i4",
)
TILES, INTERVALS, GROUPS, CHUNKS = range(4)  # the rows of Jpeg.work

# A tile is one thread block's share of a scan: so many bytes of the file while destuffing, and so
# many subsequences while decoding. The subsequences hold at least those bytes.
TILE_BYTES = 12288
TILE_SUBSEQUENCES = 224
SUBSEQUENCE_BYTES = 24  # its Subsequence, and a place in each of two work lists
SUMMARY_BYTES = 16
# One thread block's share of a component, in 8×8 blocks: a chunk while summing DC differences, and
# a group while transforming.
CHUNK_BLOCKS = 1024
GROUP_BLOCKS = 128
GROUP_PIXELS = 64 * GROUP_BLOCKS
TABLE_SET_BYTES = 9216  # a component's Huffman lookups
CODING_BYTES = 30 * 1024  # room for an image's Coding, which is mostly Huffman lookups

CONSTANTS = {
    "TILES": TILES,
    "INTERVALS": INTERVALS,
    "GROUPS": GROUPS,
    "CHUNKS": CHUNKS,
    "CHUNK_BLOCKS": CHUNK_BLOCKS,
    "TILE_BYTES": TILE_BYTES,
    "TILE_SUBSEQUENCES": TILE_SUBSEQUENCES,
    "SUBSEQUENCE_BYTES": SUBSEQUENCE_BYTES,
    "SUMMARY_BYTES": SUMMARY_BYTES,
    "GROUP_BLOCKS": GROUP_BLOCKS,
    "GROUP_PIXELS": GROUP_PIXELS,
    "TABLE_SET_BYTES": TABLE_SET_BYTES,
    "CODING_BYTES": CODING_BYTES,
}

# Upper bounds on the workspace that `decode` takes for each tile, group and image.
SCRATCH = {
    "TILE_SCRATCH": TILE_BYTES + TILE_SUBSEQUENCES * SUBSEQUENCE_BYTES + SUMMARY_BYTES,
    "GROUP_SCRATCH": GROUP_PIXELS + GROUP_BLOCKS * (4 + 8) + 4,  # ends, heads and a chunk's sum
    "IMAGE_SCRATCH": CODING_BYTES + 5120,  # descriptors and alignment
}
