// What every stage knows of a batch: where its pieces lie, and which of them a block owns.
#include "codes.cuh"
#include "threads.cuh"

// A code is looked up by its first 10 bits, or by all 16 where the first 7 are ones, which is
// where canonical codes put the long ones.
constexpr int SHORT_BITS = 10;
constexpr int LONG_WINDOWS = 512;
constexpr int LONG_BASE = (65536 - LONG_WINDOWS) >> (16 - SHORT_BITS);
constexpr int LOOKUP_ENTRIES = 1536, LOOKUP_BYTES = 2 * LOOKUP_ENTRIES;

enum Table { DC, AC, QUANTISER };

// Symbols (see huffman.cuh) by lookup_index; 0 means "search the codes". A stride is the sum of as
// many symbols of one block as the index decides, for the passes that need no coefficients.
enum Lookup { FIRST_STRIDES, AC_SYMBOLS, AC_STRIDES };
struct alignas(16) Lookups {
  unsigned short entries[3][LOOKUP_ENTRIES];
};
static_assert(sizeof(Lookups) == TABLE_SET_BYTES, "see record.py");

// What the stages find out about an image.
struct Coding {
  Lookups lookups[3];  // table set
  Codes codes[3][2];   // table set, DC or AC
  int bits[3];         // scan: its length once destuffed
  int subsequence_bits[3];
  int period[3];       // scan: blocks until its sequence of Huffman tables repeats
  int chunks_done[3];  // component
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
  // How many TILES, INTERVALS, GROUPS or CHUNKS the batch has ahead of this part's.
  __device__ long long first(int kind) const {
    return ((const int*)batch.firsts)[kind * (3 * batch.count + 1) + 3 * image + index];
  }

  // Of a scan: its destuffed bits in big-endian words, and the bit at which each interval ends.
  __device__ unsigned* words() const {
    return (unsigned*)(batch.destuffed + first(TILES) * TILE_BYTES);
  }
  __device__ int* interval_ends() const { return (int*)batch.interval_ends + first(INTERVALS); }
  // Of a scan: the bit at which each block ends.
  __device__ int* block_ends() const {
    long long before = Part{batch, image, 0}.first(GROUPS) * GROUP_BLOCKS;
    for (int scan = 0; scan < index; ++scan) before += jpeg().mcus[scan] * jpeg().mcu_blocks[scan];
    return (int*)batch.block_ends + before;
  }

  // Of a component, by block in the scan's order: the bit where its AC codes start, and the sum of
  // DC differences up to it in its chunk. By chunk: the sum of those before the chunk.
  __device__ int2* block_heads() const {
    return (int2*)batch.block_heads + first(GROUPS) * GROUP_BLOCKS;
  }
  __device__ int* chunk_sums() const { return (int*)batch.chunk_sums + first(CHUNKS); }
  __device__ int table_set() const { return min(index, jpeg().table_sets - 1); }
};

// The part that holds one of the batch's TILES, GROUPS or CHUNKS. All threads call it.
__device__ __forceinline__ Part part_of(const Batch& batch, int kind, int number) {
  const int parts = 3 * batch.count;
  const int* ends = (const int*)batch.firsts + kind * (parts + 1) + 1;
  int before = 0;
  for (int base = 0; base < parts && before == base; base += blockDim.x) {
    const int part = base + threadIdx.x;
    before += __syncthreads_count(part < parts && ends[part] <= number);
  }
  return {batch, before / 3, before % 3};
}

// The same answer in every thread, though another block may raise the flag meanwhile.
__device__ __forceinline__ bool is_flagged(const Part& part) {
  return __syncthreads_or(threadIdx.x == 0 && part.flag());
}
