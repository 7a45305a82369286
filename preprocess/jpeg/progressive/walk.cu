// Stage 2: finds the bit at which each block starts in each AC scan, and decodes the DC scans.
//
// A refinement has a correction bit for every coefficient that is already nonzero, so it cannot be
// entered midway as a sequential scan can. A warp therefore walks a whole scan, one symbol after
// another, and does as little as it can for each: the next stage decodes and checks them.
#include "band.cuh"

// Whether a walk that stopped at `position` has used all the interval's bytes, and no more.
__device__ __forceinline__ bool fills(const Image& image, const Scan& scan, int interval,
                                      int position) {
  return (unsigned)(image.interval_ends(scan)[interval] - position) < 8;
}

// A lane owns a restart interval at a time. A refinement is one bit a block, and needs no notes.
__device__ __forceinline__ bool walk_dc(const Image& image, const Scan& scan,
                                        const ScanState& state, unsigned short* lookups) {
  unsigned order = 0;  // the component of each block of an MCU, two bits each from the lowest
  int mcu_blocks = 0;
#pragma unroll 1
  for (int c = 0; c < 3; ++c) {
    if (!(scan.members >> c & 1)) continue;
    const int blocks = scan.members == 1 << c ? 1 : image.jpeg.across[c] * image.jpeg.down[c];
    order |= (c * 0x55555 & ((1 << 2 * blocks) - 1)) << 2 * mcu_blocks;
    mcu_blocks += blocks;
  }
  for (int i = threadIdx.x; !scan.refines && i < sizeof state.lookups / 16; i += 32) {
    ((uint4*)lookups)[i] = ((const uint4*)state.lookups)[i];
  }
  __syncwarp();

  const unsigned* words = image.words(scan);
  int* levels = image.notes(scan);
  bool sound = true;
  for (int interval = threadIdx.x; interval < intervals_in(scan); interval += 32) {
    int block = interval * scan.interval_blocks;
    const int end = min(block + scan.interval_blocks, scan.blocks);
    const int stop = image.interval_ends(scan)[interval];
    BitReader reader(words, image.interval_start(scan, interval));
    if (scan.refines) reader.position += end - block, block = end;
    unsigned coming = order;
    for (int sums[3] = {}; block < end && reader.position < stop; ++block) {
      const unsigned c = coming & 3, bits = reader.peek();
      coming = coming >> 2 | c << 2 * (mcu_blocks - 1);
      const Symbol symbol = read_symbol(lookups + c * LOOKUP_ENTRIES, state.codes[c], bits);
      reader.position += symbol.length() + symbol.size();
      const int level = symbol.value(bits) + (c == 0 ? sums[0] : c == 1 ? sums[1] : sums[2]);
#pragma unroll
      for (int i = 0; i < 3; ++i) sums[i] = c == i ? level : sums[i];
      levels[block] = level;
      sound &= symbol.size() != UNSOUND_SIZE && level == (short)level;
    }
    sound &= block == end && fills(image, scan, interval, reader.position);
  }
  return sound;
}

// The blocks go by 32 at a time, a lane each. `producers` are the scans that must have passed
// them first. MARKS: a later scan needs to know which coefficients this one makes nonzero.
template <bool REFINES, bool MARKS>
__device__ __forceinline__ bool walk_ac(const Image& image, const Scan& scan, ScanState& state,
                                        unsigned long long producers, BandTables& tables) {
  const int lane = threadIdx.x, component = __ffs(scan.members) - 1;
  unsigned long long* masks = image.masks() + image.first_block(component);
  int* starts = image.notes(scan);
  BandWalker<REFINES, MARKS> walker(tables, image.words(scan), state.lookups[component],
                                    state.codes[component], scan.last - scan.first + 1);
  int ready = 0;  // blocks that this lane's producers are known to have passed
  for (int interval = 0, first = 0; first < scan.blocks; ++interval) {
    const int end = min(first + scan.interval_blocks, scan.blocks);
    const int stop = image.interval_ends(scan)[interval];
    for (int count; first < end; first += count) {
      count = min(32, end - first);
      // Producers took their scans earlier, so they are running, and they end by passing all.
      for (int nap = 0; REFINES && __any_sync(ALL_LANES, ready < first + count); nap = 1000) {
        if (nap) __nanosleep(nap);
        ready = scan.blocks;
        for (int other = lane; other < MAX_SCANS; other += 32) {
          if (producers >> other & 1) ready = min(ready, *(volatile int*)&image.state(other).walked);
        }
        __threadfence();
        __syncwarp();
      }
      const bool owns = lane < count;
      const Walked own =
          walker.walk(count, REFINES && owns ? __ldcg(masks + first + lane) >> scan.first : 0, stop);
      if (walker.position() > stop) return false;
      if (owns) starts[first + lane] = own.start;
      if (MARKS && own.marks) atomicOr(masks + first + lane, own.marks << (scan.first - 1));
      if (MARKS && first / 128 != (first + count) / 128) {
        __threadfence();
        __syncwarp();
        if (lane == 0) *(volatile int*)&state.walked = first + count;
      }
    }
    if (walker.run || !fills(image, scan, interval, walker.position())) return false;
    walker.at = stop - walker.origin;
  }
  return true;
}

// A block is one warp, and owns a scan. Scans are handed out in the files' order as blocks start,
// so none waits for one that has not started.
extern "C" __global__ void __launch_bounds__(32, 16)
    walk_scans(const __grid_constant__ Batch batch) {
  __shared__ BandTables tables;
  static_assert(sizeof tables >= sizeof(ScanState::lookups), "DC scans keep their lookups there");
  const int lane = threadIdx.x, count = batch.count;
  const int ticket = __shfl_sync(ALL_LANES, lane ? 0 : atomicAdd((int*)batch.flags + count, 1), 0);
  const Image image(batch, ticket % count);
  const int index = ticket / count;
  if (index >= image.jpeg.scan_count) return;
  const Scan scan = image.scan(index);
  ScanState& state = image.state(index);

  unsigned long long overlapping = 0;  // the scans that share coefficients with this one
  for (int base = 0; base < MAX_SCANS; base += 32) {
    const Scan& other = image.scan(min(base + lane, image.jpeg.scan_count - 1));
    const bool overlaps = base + lane < image.jpeg.scan_count && other.members == scan.members &&
                          other.first <= scan.last && other.last >= scan.first;
    overlapping |= (unsigned long long)__ballot_sync(ALL_LANES, overlaps) << base;
  }
  const unsigned long long producers = overlapping & ((1ULL << index) - 1);
  const bool marks = overlapping >> index > 1;

  bool sound;
  if (__any_sync(ALL_LANES, image.flag)) sound = false;
  else if (!scan.first) sound = walk_dc(image, scan, state, (unsigned short*)&tables);
  else if (scan.refines && marks) sound = walk_ac<true, true>(image, scan, state, producers, tables);
  else if (scan.refines) sound = walk_ac<true, false>(image, scan, state, producers, tables);
  else sound = walk_ac<false, true>(image, scan, state, producers, tables);
  if (!sound) image.flag = 1;
  __threadfence();
  __syncwarp();
  if (lane == 0) *(volatile int*)&state.walked = scan.blocks;
}
