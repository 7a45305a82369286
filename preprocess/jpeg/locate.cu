// Stage 4: notes where each 8×8 block ends, and checks that every restart interval holds exactly
// its blocks.
#include "subsequence.cuh"

// Blocks are counted from the first that ends in the subsequence, which is the scan's `first`.
struct Locator {
  int* ends;
  int origin, first, interval_blocks, scan_blocks;
  int limit;  // the block after the current interval's last
  bool sound = true;

  __device__ void interval_starts(int interval, int blocks) {
    limit = min((interval + 1) * interval_blocks, scan_blocks) - first;
    sound &= first + blocks >= interval * interval_blocks;
  }
  __device__ void block_ends(int block, int position) {
    if (block < limit) ends[block] = origin + position;
  }
  // Some cameras send surplus bytes after the last block, which libjpeg skips.
  __device__ void interval_ends(int blocks) {
    sound &= blocks == limit || (first + limit == scan_blocks && blocks > limit);
  }
};

// A block owns a tile, a thread one subsequence.
extern "C" __global__ void __launch_bounds__(TILE_SUBSEQUENCES, 5)
    locate_blocks(const __grid_constant__ Batch batch) {
  extern __shared__ Lookups lookups[];  // the batch's most table sets
  __shared__ __align__(16) unsigned words[staged_words(TILE_SUBSEQUENCES)];

  const Part scan = part_of(batch, TILES, blockIdx.x);
  if (is_flagged(scan)) return;
  const Jpeg& jpeg = scan.jpeg();
  const int owned = (blockIdx.x - scan.first(TILES)) * TILE_SUBSEQUENCES;
  const int index = owned + threadIdx.x, mcu_blocks = jpeg.mcu_blocks[scan.index];
  const int in_tile = work_lists_of(scan)[index];
  const int before_tile = ((const Tile*)batch.summaries)[blockIdx.x].blocks_before;
  const unsigned entry = subsequences_of(scan)[index].entry;
  ScanReader reader(scan, lookups);
  if (owned >= reader.subsequences) return;
  reader.stage(words, owned, owned + TILE_SUBSEQUENCES);
  __syncthreads();
  if (index >= reader.subsequences) return;

  const int first = before_tile + in_tile;
  Locator locator{scan.block_ends() + first, reader.origin, first,
                  jpeg.interval_mcus[scan.index] * mcu_blocks, jpeg.mcus[scan.index] * mcu_blocks};
  reader.decode(index, entry, locator);
  if (!locator.sound) scan.flag() = 1;
}
