// What every stage knows of a batch: where its pieces lie, and which of them a block owns.

constexpr unsigned ALL_LANES = 0xffffffffu;

// A code is looked up by its first 10 bits, or by all 16 where the first 7 are ones, which is
// where canonical codes put the long ones.
constexpr int SHORT_BITS = 10;
constexpr int LONG_WINDOWS = 512;
constexpr int LONG_BASE = (65536 - LONG_WINDOWS) >> (16 - SHORT_BITS);
constexpr int LOOKUP_ENTRIES = 1536;

struct alignas(16) Huffman {
  unsigned short lookup[LOOKUP_ENTRIES];  // see huffman.cuh; 0 means "search the codes"
  struct Codes {
    int limit[17];   // by length: the first 16-bit window that starts with a longer code
    int offset[17];  // by length: a code's symbol is symbols[code + offset]
    unsigned char symbols[256];
  } codes;
};

// What the stages find out about an image.
struct Coding {
  Huffman huffman[3][2];  // component, DC or AC
  int bits[3];            // scan: its length once destuffed
  int subsequence_bits[3];
  int period[3];  // scan: blocks until its sequence of Huffman tables repeats
};
static_assert(sizeof(Coding) <= CODING_BYTES, "record.py reserves too little");

// A scan or a component of an image.
struct Part {
  const Batch& batch;
  int image, index;

  __device__ const Jpeg& jpeg() const { return ((const Jpeg*)batch.jpegs)[image]; }
  __device__ Coding& coding() const { return ((Coding*)batch.codings)[image]; }
  __device__ int& flag() const { return ((int*)batch.flags)[image]; }
  __device__ const unsigned char* file() const {
    return ((const unsigned char* const*)batch.files)[image];
  }
  // How many TILES, INTERVALS or GROUPS the batch has ahead of this part's.
  __device__ long long first(int kind) const {
    return ((const int*)batch.firsts)[kind * (3 * batch.count + 1) + 3 * image + index];
  }

  // Of a scan: its destuffed bits in big-endian words, and the bit at which each interval ends.
  __device__ unsigned* words() const {
    return (unsigned*)(batch.destuffed + first(TILES) * TILE_BYTES);
  }
  __device__ int* interval_ends() const { return (int*)batch.interval_ends + first(INTERVALS); }

  // Of a component, by block in the scan's order: the bit where its AC codes start, and its DC.
  __device__ int* positions() const { return (int*)batch.positions + first(GROUPS) * GROUP_BLOCKS; }
  __device__ unsigned short* dc_terms() const {
    return (unsigned short*)batch.dc_terms + first(GROUPS) * GROUP_BLOCKS;
  }
};

// In a grid with a block for each of the batch's TILES or GROUPS, the part that this block's
// belongs to. All threads call it.
__device__ __forceinline__ Part part_of_block(const Batch& batch, int kind) {
  const int parts = 3 * batch.count;
  const int* ends = (const int*)batch.firsts + kind * (parts + 1) + 1;
  int before = 0;
  for (int base = 0; base < parts && before == base; base += blockDim.x) {
    const int part = base + threadIdx.x;
    before += __syncthreads_count(part < parts && ends[part] <= (int)blockIdx.x);
  }
  return {batch, before / 3, before % 3};
}

// The same answer in every thread, though another block may raise the flag meanwhile.
__device__ __forceinline__ bool is_flagged(const Part& part) {
  return __syncthreads_or(threadIdx.x == 0 && part.flag());
}

struct Scanned {
  int before, total;
};

// Combines the values of the threads before this one, and of all. 0 must be the identity.
template <class Combine>
__device__ __forceinline__ Scanned scan_block(int value, Combine combine) {
  __shared__ int warp_totals[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto scan_warp = [&](int running) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, running, distance);
      if (lane >= distance) running = combine(earlier, running);
    }
    return running;
  };
  const int in_warp = scan_warp(value);
  __syncthreads();
  if (lane == 31) warp_totals[warp] = in_warp;
  __syncthreads();
  const int warps = scan_warp(lane < blockDim.x / 32 ? warp_totals[lane] : 0);
  const int earlier_lanes = __shfl_up_sync(ALL_LANES, in_warp, 1);
  const int earlier_warps = __shfl_sync(ALL_LANES, warps, max(warp - 1, 0));
  return {combine(warp ? earlier_warps : 0, lane ? earlier_lanes : 0),
          __shfl_sync(ALL_LANES, warps, 31)};
}

__device__ __forceinline__ Scanned sum_block(int value) {
  return scan_block(value, [](int a, int b) { return (int)((unsigned)a + b); });
}
