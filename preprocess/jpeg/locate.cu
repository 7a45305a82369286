// Stage 4: notes where each 8×8 block starts and its DC term, and checks that every restart
// interval holds exactly its blocks.
#include "subsequence.cuh"

// Where the blocks at one place in the MCU go in the batch's arrays: at first + MCU × stride.
struct Destination {
  unsigned first, stride;
};

struct Locator {
  int* positions;
  unsigned short* dc_terms;
  const Destination* destinations;
  int origin, mcu_blocks, interval_blocks, scan_blocks;
  int block, mcu, place;
  int interval_end, last_block;  // of the current interval: its bit, and the block after its last
  bool sound = true;

  __device__ void interval_starts(int interval, int end) {
    interval_end = end;
    last_block = min((interval + 1) * interval_blocks, scan_blocks);
    sound &= block >= interval * interval_blocks;
  }
  // What follows an interval's last block is padding, which can look like more blocks.
  __device__ void block_starts(Symbol symbol, unsigned window, int position) {
    if (block >= last_block) return;
    const unsigned index = destinations[place].first + mcu * destinations[place].stride;
    positions[index] = origin + position;
    dc_terms[index] = symbol.value(window);
    sound &= symbol.packed != Symbol::invalid(false).packed;
  }
  __device__ void block_ends(int position) {
    // Some cameras send more bytes than the blocks take, which libjpeg skips.
    if (++block == last_block) sound &= position <= interval_end;
    if (++place == mcu_blocks) place = 0, ++mcu;
  }
  __device__ void interval_ends() {
    sound &= block == last_block || (last_block == scan_blocks && block > last_block);
  }
};

// A block owns a tile, a thread one subsequence.
extern "C" __global__ void __launch_bounds__(TILE_SUBSEQUENCES)
    locate_blocks(const Batch* __restrict__ batch) {
  __shared__ __align__(16) unsigned short lookups[6 * LOOKUP_ENTRIES];
  __shared__ __align__(16) unsigned words[staged_words(TILE_SUBSEQUENCES)];
  __shared__ Destination destinations[10];

  const Part scan = part_of_block(*batch, TILES);
  if (is_flagged(scan)) return;
  const Jpeg& jpeg = scan.jpeg();
  const int first = (blockIdx.x - scan.first(TILES)) * TILE_SUBSEQUENCES;
  const int index = first + threadIdx.x, mcu_blocks = jpeg.mcu_blocks[scan.index];
  ScanReader reader(scan, lookups);
  if (first >= reader.subsequences) return;
  reader.stage(words, first, first + TILE_SUBSEQUENCES);
  if (threadIdx.x < mcu_blocks) {
    const int component = reader.order >> 2 * threadIdx.x & 3;
    unsigned start = Part{*batch, scan.image, component}.first(GROUPS) * GROUP_BLOCKS;
    for (int place = 0; place < threadIdx.x; ++place) {
      start += (reader.order >> 2 * place & 3) == component;
    }
    destinations[threadIdx.x] = {start, (unsigned)(jpeg.across[component] * jpeg.down[component])};
  }
  __syncthreads();
  if (index >= reader.subsequences) return;

  const int block = work_lists_of(scan)[index];
  Locator locator{(int*)batch->positions,
                  (unsigned short*)batch->dc_terms,
                  destinations,
                  reader.origin,
                  mcu_blocks,
                  jpeg.interval_mcus[scan.index] * mcu_blocks,
                  jpeg.mcus[scan.index] * mcu_blocks,
                  block,
                  block / mcu_blocks,
                  block % mcu_blocks};
  reader.decode(index, subsequences_of(scan)[index].entry, locator);
  if (!locator.sound) scan.flag() = 1;
}

// A block owns a component, a thread eight blocks at a time. It turns DC differences into running
// sums that ignore restarts, modulo 2^16 as libjpeg stores them.
extern "C" __global__ void __launch_bounds__(DC_THREADS) sum_dc(const Batch* __restrict__ batch) {
  const Part component{*batch, (int)blockIdx.x, (int)blockIdx.y};
  const int vectors = component.jpeg().work[GROUPS][component.index] * (GROUP_BLOCKS / 8);
  uint4* terms = (uint4*)component.dc_terms();
  const auto load = [&](int index) { return index < vectors ? terms[index] : uint4{}; };
  unsigned carry = 0;
  uint4 next = load(threadIdx.x);
  for (int base = 0; base < vectors; base += DC_THREADS) {
    const int index = base + threadIdx.x;
    const unsigned pairs[4] = {next.x, next.y, next.z, next.w};
    next = load(index + DC_THREADS);
    unsigned own = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) own += pairs[i] + (pairs[i] >> 16);
    const Scanned sum = sum_block(own);
    unsigned running = carry + sum.before, sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned low = running + pairs[i];
      running = low + (pairs[i] >> 16);
      sums[i] = (low & 0xffff) | running << 16;
    }
    if (index < vectors) terms[index] = make_uint4(sums[0], sums[1], sums[2], sums[3]);
    carry += sum.total;
  }
}
