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
// A stream built never to fall into step is settled one subsequence a round. Past this many it is
// flagged, so that it cannot hold the GPU for long.
constexpr int MAX_SETTLING_STEPS = 8192;
constexpr unsigned NO_STATE = ~0u;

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
extern "C" __global__ void __launch_bounds__(SYNCHRONISE_THREADS)
    synchronise_tiles(const __grid_constant__ Batch batch) {
  __shared__ Lookups lookups[3];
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
  if (exists && slot >= RUN_UP) {
    subsequences_of(scan)[index] = {entries[slot], exits[slot], blocks[slot], decoded ? 0 : REPEAT};
  }
}

// For each subsequence that a thread of the block holds, the nearest earlier one that is not a
// repeat. `latest` carries that on from one call to the next.
__device__ __forceinline__ int source_of(int index, bool is_source, int& latest) {
  const Scanned found = scan_block(is_source ? index : 0, [](int a, int b) { return max(a, b); });
  const int source = max(latest, found.before);
  latest = max(latest, found.total);
  return source;
}

// Decodes again until every subsequence but the repeats is entered as the one before it exits.
// False if that takes more than the steps that are left. All threads call it.
__device__ __forceinline__ bool mend(const ScanReader& reader, Subsequence* all, int* work,
                                     int& steps_left) {
  __shared__ int listed;
  const int total = reader.subsequences;
  int* next_work = work + total;
  if (threadIdx.x == 0) listed = 0;

  // A list holds the subsequences whose exit is not their successor's entry.
  for (int base = 0, latest = 0; base < total; base += SETTLE_THREADS, --steps_left) {
    const int index = base + threadIdx.x;
    const bool is_source = index < total && all[index].link != REPEAT;
    const int source = source_of(index, is_source, latest);
    if (is_source && index) {
      all[source].link = index;
      if (all[source].exit != all[index].entry) work[atomicAdd(&listed, 1)] = source;
    }
  }
  for (int done = 0;;) {
    __syncthreads();
    const int count = listed - done;
    if (!count) return true;
    done += count;
    for (int base = 0; base < count; base += SETTLE_THREADS) {
      if (--steps_left < 0) return false;
      const bool busy = base + threadIdx.x < count;
      const Subsequence source = all[busy ? work[base + threadIdx.x] : 0];
      __syncthreads();
      if (!busy) continue;
      const Subsequence old = all[source.link];
      Subsequence found = reader.decode(source.link, source.exit, Unobserved());
      found.link = old.link;
      all[source.link] = found;
      if (found.link && found.exit != old.exit) next_work[atomicAdd(&listed, 1) - done] = source.link;
    }
    int* const emptied = work;
    work = next_work, next_work = emptied;
  }
}

// A block owns a scan, a thread one subsequence at a time. It mends what the tiles could not see:
// their borders and the ends of flat runs. Then it numbers the blocks.
extern "C" __global__ void __launch_bounds__(SETTLE_THREADS)
    settle_scans(const __grid_constant__ Batch batch) {
  __shared__ Lookups lookups[3];
  const Part scan{batch, (int)blockIdx.x, (int)blockIdx.y};
  if (scan.index >= scan.jpeg().scans || is_flagged(scan)) return;
  const ScanReader reader(scan, lookups);
  const int total = reader.subsequences;
  Subsequence* all = subsequences_of(scan);
  int* work = work_lists_of(scan);

  for (int steps_left = MAX_SETTLING_STEPS + 2 * total / SETTLE_THREADS;
       mend(reader, all, work, steps_left);) {
    int ended = 0;
    bool settled = true;
    for (int base = 0, latest = 0; base < total; base += SETTLE_THREADS) {
      const int index = base + threadIdx.x;
      Subsequence own = index < total ? all[index] : Subsequence{};
      const int source = source_of(index, index < total && own.link != REPEAT, latest);
      if (own.link == REPEAT) {
        own = all[source];
        // Bits can repeat sooner than states do. Then the run has to be decoded after all.
        settled &= own.exit == own.entry;
        all[index] = own.exit == own.entry ? Subsequence{own.entry, 0, 0, REPEAT}
                                           : Subsequence{NO_STATE, 0, 0, 0};
      }
      const Scanned sum = sum_block(own.blocks);
      if (index < total) work[index] = ended + sum.before;
      ended += sum.total;
    }
    if (!__syncthreads_and(settled)) continue;
    if (ended >= scan.jpeg().mcus[scan.index] * scan.jpeg().mcu_blocks[scan.index]) return;
    break;
  }
  scan.flag() = 1;
}
