// Stage 3: mends what the tiles could not see, their borders and the ends of flat runs, and numbers
// the 8×8 blocks. Afterwards every subsequence's entry follows from the scan's start.
#include "subsequence.cuh"

// A stream built never to fall into step is settled one subsequence a round. Past this many it is
// flagged, so that it cannot hold the GPU for long.
constexpr int MAX_SETTLING_STEPS = 4096;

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
      if (!found.link || found.exit == old.exit) continue;
      next_work[atomicAdd(&listed, 1) - done] = source.link;
    }
    int* const emptied = work;
    work = next_work, next_work = emptied;
  }
}

// Goes through every subsequence. Gives the scan's blocks, or 0 if it takes too long to settle.
__device__ __forceinline__ int settle_subsequences(const Part& scan) {
  __shared__ Lookups lookups[3];
  const ScanReader reader(scan, lookups);
  const int total = reader.subsequences;
  Subsequence* all = subsequences_of(scan);
  int* work = work_lists_of(scan);

  int steps_left = MAX_SETTLING_STEPS + 2 * total / SETTLE_THREADS;
  while (mend(reader, all, work, steps_left)) {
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
    if (__syncthreads_and(settled)) return ended;
  }
  return 0;
}

// A block owns a scan, a thread one tile or subsequence at a time.
extern "C" __global__ void __launch_bounds__(SETTLE_THREADS)
    settle_scans(const __grid_constant__ Batch batch) {
  const Part scan{batch, (int)blockIdx.x, (int)blockIdx.y};
  if (scan.index >= scan.jpeg().scans) return;
  Tile* tiles = (Tile*)batch.summaries + scan.first(TILES);
  if (is_flagged(scan)) return;
  const int count = (subsequences_in(scan) + TILE_SUBSEQUENCES - 1) / TILE_SUBSEQUENCES;

  // In most photos each tile is entered as the one before it exits, and nothing needs mending.
  int ended = 0;
  bool joined = true;
  for (int base = 0; base < count; base += SETTLE_THREADS) {
    const int index = base + threadIdx.x;
    const Tile own = index < count ? tiles[index] : Tile{};
    if (index && index < count) joined &= own.entry == tiles[index - 1].exit;
    joined &= own.exit != NO_STATE;
    const Scanned sum = sum_block(own.blocks);
    if (index < count) tiles[index].blocks_before = ended + sum.before;
    ended += sum.total;
  }
  if (!__syncthreads_and(joined)) {
    for (int i = threadIdx.x; i < count; i += SETTLE_THREADS) tiles[i].blocks_before = 0;
    ended = settle_subsequences(scan);
  }
  if (ended < scan.jpeg().mcus[scan.index] * scan.jpeg().mcu_blocks[scan.index]) scan.flag() = 1;
}
