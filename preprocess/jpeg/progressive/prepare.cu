// Stage 1: builds each scan's Huffman lookups, and copies its data without stuffed zeros, fill
// bytes and restart markers.
#include "image.cuh"

static_assert(PREPARE_THREADS == 256, "a thread owns a symbol");

// False if libjpeg would refuse the table. All threads call it.
__device__ __forceinline__ bool build_table(const unsigned char* source, bool dc, Codes& codes,
                                            unsigned short* lookup) {
  __shared__ int symbols;
  if (!__syncthreads_and(threadIdx.x || assign_codes(source, codes, symbols))) return false;
  const int symbol = threadIdx.x < symbols ? source[16 + threadIdx.x] : 0;
  codes.symbols[threadIdx.x] = symbol;
  if (__syncthreads_or(dc && symbol > 15)) return false;
#pragma unroll 1
  for (int i = threadIdx.x; i < LOOKUP_ENTRIES; i += PREPARE_THREADS) {
    const Symbol found = search(codes, i << (16 - LOOKUP_BITS));
    lookup[i] = found.length() <= LOOKUP_BITS ? found.packed : 0;
  }
  return true;
}

// False unless the restart markers are all there, and in order. All threads call it.
__device__ __forceinline__ bool destuff(const Image& image, const Scan& scan) {
  const int start = scan.start, end = scan.end, intervals = intervals_in(scan);
  unsigned char* target = (unsigned char*)image.words(scan);
  int* interval_ends = image.interval_ends(scan);
  int bytes = 0, restarts = 0;
  bool sound = true;
  for (int base = start & ~15; base < end; base += 16 * PREPARE_THREADS) {
    const int own = base + 16 * threadIdx.x;
    unsigned words[4] = {}, data = 0, markers = 0;  // a bit a byte
    if (own < end) {
      const uint4 loaded = *(const uint4*)(image.file + own);
      words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
      unsigned ff = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) ff |= ((words[i / 4] >> i % 4 * 8 & 255) == 0xFF) << i;
      const unsigned inside = (1u << min(end - own, 16)) - (1u << max(start - own, 0));
      ff &= inside;
      const unsigned follows_ff = ff << 1 | (own > start && image.file[own - 1] == 0xFF);
      data = inside & ~ff & ~follows_ff;
      for (; ff; ff &= ff - 1) {
        const int i = __ffs(ff) - 1, code = image.file[own + i + 1];
        if (code == 0) data |= 1u << i, sound &= !(follows_ff >> i & 1);
        else if (code != 0xFF) markers |= 1u << i;
      }
    }
    const Scanned counts = sum_block(__popc(data) | __popc(markers) << 16);
    int next = bytes + (counts.before & 0xffff), interval = restarts + (counts.before >> 16);
    for (; markers; markers &= markers - 1, ++interval) {
      const int i = __ffs(markers) - 1;
      sound &= interval + 1 < intervals && image.file[own + i + 1] == 0xD0 + interval % 8;
      if (sound) interval_ends[interval] = 8 * (next + __popc(data & ((1u << i) - 1)));
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (data >> i & 1) target[next++ ^ 3] = words[i / 4] >> i % 4 * 8;
    }
    bytes += counts.total & 0xffff, restarts += counts.total >> 16;
  }
  if (threadIdx.x == 0) interval_ends[intervals - 1] = 8 * bytes;
  return sound && restarts == intervals - 1;
}

// A block owns a scan. A thread owns entries of its tables, and then 16 of its bytes at a time.
extern "C" __global__ void __launch_bounds__(PREPARE_THREADS, 4)
    prepare_scans(const __grid_constant__ Batch batch) {
  const Image image(batch, blockIdx.x);
  const int index = blockIdx.y, scans = image.jpeg.scan_count;
  if (index >= scans) return;
  const Scan scan = image.scan(index);
  ScanState& state = image.state(index);
  if (threadIdx.x == 0) state.walked = 0;
  unsigned long long* masks = image.masks();
  const int blocks = image.jpeg.blocks;
  for (int i = index * PREPARE_THREADS + threadIdx.x; i < blocks; i += scans * PREPARE_THREADS) {
    masks[i] = 0;
  }
  bool sound = true;
#pragma unroll 1
  for (int c = 0; c < 3; ++c) {
    const unsigned at = image.scan(index).table_at[c];
    if (at) sound &= build_table(image.file + at, !scan.first, state.codes[c], state.lookups[c]);
  }
  if (!destuff(image, scan) || !sound) image.flag = 1;
}
