// Stage 2: finds the state in which each subsequence is entered.
//
// Huffman decoding from a wrong state soon falls into step with the right one. So each subsequence
// is decoded from a guess, and again whenever its predecessor's exit differs from its entry. Once
// none differs, all follow from the scan's known start.
//
// A flat area repeats one short pattern, in which a wrong state can last for ever. There a
// subsequence repeats the bits of the one before it, and is left out: if that one exits as it was
// entered, so does the repeat.
#include "subsequence.cuh"

// The first warp decodes the end of the tile before, only to reach this tile in the right state.
constexpr int RUN_UP = SYNCHRONISE_THREADS - TILE_SUBSEQUENCES;

// Whether a subsequence has the bits of the two before it, and no restart falls in the three. The
// first of such a run may still be entered in the last MCU that is not flat; the second is not.
__device__ bool is_repeat(const ScanReader& reader, int index) {
  const int length = reader.subsequence_bits, start = (index - 2) * length;
  if (index < 2 || start + 3 * length + 64 > reader.bits) return false;
  const auto window = [&](int bit) {
    return __funnelshift_l(reader.words[bit / 32 + 1], reader.words[bit / 32], bit);
  };
  for (int bit = start; bit < start + 2 * length + 32; bit += 32) {
    if (window(bit) != window(bit + length)) return false;
  }
  return reader.interval_ends[reader.interval_at(start)] > start + 3 * length + 32;
}

// A block owns a tile. A thread owns one subsequence; those to be decoded in a round are dealt out
// anew, so that they fill as few warps as can be.
extern "C" __global__ void __launch_bounds__(SYNCHRONISE_THREADS, 5)
    synchronise_tiles(const __grid_constant__ Batch batch) {
  extern __shared__ Lookups lookups[];  // the batch's most table sets
  __shared__ __align__(16) unsigned words[staged_words(SYNCHRONISE_THREADS)];
  __shared__ unsigned entries[SYNCHRONISE_THREADS], exits[SYNCHRONISE_THREADS];
  __shared__ unsigned short blocks[SYNCHRONISE_THREADS];
  __shared__ unsigned char work[SYNCHRONISE_THREADS];
  __shared__ int listed;

  const Part scan = part_of(batch, TILES, blockIdx.x);
  if (scan.flag()) return;
  const int owned = (blockIdx.x - scan.first(TILES)) * TILE_SUBSEQUENCES, first = owned - RUN_UP;
  ScanReader reader(scan, lookups);
  if (owned >= reader.subsequences) return;
  const int slot = threadIdx.x, index = first + slot;
  const bool exists = index >= 0 && index < reader.subsequences;
  const bool decoded = exists && !is_repeat(reader, index);
  reader.stage(words, max(first, 0), owned + TILE_SUBSEQUENCES);
  entries[slot] = 0, exits[slot] = NO_STATE, blocks[slot] = 0;
  if (slot == 0) listed = 0;
  __syncthreads();

  bool stale = decoded;
  for (int done = 0;;) {
    if (stale) work[atomicAdd(&listed, 1) - done] = slot;
    const int count = __syncthreads_count(stale);
    if (!count) break;
    done += count;
    if (slot < count) {
      const int taken = work[slot];
      const Subsequence found = reader.decode(first + taken, entries[taken], Unobserved());
      exits[taken] = found.exit, blocks[taken] = found.blocks;
    }
    __syncthreads();
    stale = decoded && slot && exits[slot - 1] != NO_STATE && exits[slot - 1] != entries[slot];
    if (stale) entries[slot] = exits[slot - 1];
  }

  const bool is_owned = exists && slot >= RUN_UP;
  const bool has_repeats = __syncthreads_or(is_owned && !decoded);
  const Scanned sum = sum_block(is_owned ? blocks[slot] : 0);
  if (!is_owned) return;
  subsequences_of(scan)[index] = {entries[slot], exits[slot], blocks[slot], decoded ? 0 : REPEAT};
  work_lists_of(scan)[index] = sum.before;
  if (slot + 1 == SYNCHRONISE_THREADS || index + 1 == reader.subsequences) {
    const unsigned exit = has_repeats ? NO_STATE : exits[slot];
    ((Tile*)batch.summaries)[blockIdx.x] = {entries[RUN_UP], exit, sum.total};
  }
}
