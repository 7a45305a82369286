// What every stage knows of a progressive image: where its pieces lie, and how to read a symbol.
#include "../codes.cuh"
#include "../threads.cuh"

constexpr int LOOKUP_BITS = 10, LOOKUP_ENTRIES = 1 << LOOKUP_BITS;

// A code's length << 8 | its symbol.
struct Symbol {
  unsigned packed;

  __device__ int length() const { return packed >> 8; }
  __device__ int zeros() const { return packed >> 4 & 15; }
  __device__ int size() const { return packed & 15; }  // the value bits after the code
  // Then zeros() bits follow the code, and say how many blocks end here.
  __device__ bool ends_band() const { return !size() && zeros() < 15; }

  // The `count` bits after the code, from the 32 that start with it.
  __device__ int raw(unsigned bits, int count) const {
    return __funnelshift_l(bits << length(), 0, count);
  }
  __device__ int value(unsigned bits) const {
    const int ones = (1 << size()) - 1, found = raw(bits, size());
    return 2 * found < ones ? found - ones : found;
  }
};
// An unknown code reads as a value of this size, which no sound stream has.
constexpr int UNSOUND_SIZE = 15;

__device__ __forceinline__ Symbol search(const Codes& codes, int window) {
  const Code code = find_code(codes, window);
  return {(unsigned)(window < codes.limit[16] ? code.length << 8 | code.symbol
                                              : 16 << 8 | UNSOUND_SIZE)};
}

// `lookup` holds the Symbols of short codes, and 0 for others.
__device__ __forceinline__ Symbol read_symbol(const unsigned short* lookup, const Codes& codes,
                                              unsigned bits) {
  const Symbol symbol{lookup[bits >> (32 - LOOKUP_BITS)]};
  return symbol.packed ? symbol : search(codes, bits >> 16);
}

// What the stages find out about a scan.
struct alignas(16) ScanState {
  unsigned short lookups[3][LOOKUP_ENTRIES];  // component
  Codes codes[3];
  int walked;  // blocks whose masks have this scan's coefficients
};
static_assert(sizeof(ScanState) <= SCAN_STATE_BYTES && SCAN_STATE_BYTES % 16 == 0, "");

// In a block's note of an AC scan: it lies in an end-of-band run, and has no symbols.
constexpr int IN_RUN = 1 << 30;
static_assert(8 * MAX_SCAN_BYTES < IN_RUN, "");

__device__ __forceinline__ int intervals_in(const Scan& scan) {
  return (scan.blocks - 1) / scan.interval_blocks + 1;
}

struct Image {
  const ProgressiveJpeg& jpeg;
  char* scratch;
  const unsigned char* file;
  int& flag;

  __device__ Image(const Batch& batch, int index)
      : jpeg(*(const ProgressiveJpeg*)(batch.jpegs + index * batch.record_bytes)),
        scratch(((char* const*)batch.scratch)[index]),
        file(((const unsigned char* const*)batch.files)[index]),
        flag(((int*)batch.flags)[index]) {}

  __device__ const Scan& scan(int index) const { return jpeg.scans[index]; }
  __device__ int first_block(int component) const { return jpeg.picture[component] / 64; }
  // By block, a bit a coefficient that is known not to be zero.
  __device__ unsigned long long* masks() const {
    return (unsigned long long*)(scratch + 64LL * jpeg.blocks);
  }
  __device__ ScanState& state(int index) const {
    return *(ScanState*)((char*)(masks() + jpeg.blocks) + index * SCAN_STATE_BYTES);
  }

  // By block in the scan's order: its DC level, or the bit at which its AC data starts.
  __device__ int* notes(const Scan& scan) const { return (int*)(scratch + scan.scratch_at); }
  // The bit at which each restart interval ends.
  __device__ int* interval_ends(const Scan& scan) const { return notes(scan) + scan.blocks; }
  __device__ int interval_start(const Scan& scan, int interval) const {
    return interval ? interval_ends(scan)[interval - 1] : 0;
  }
  // The destuffed bits, in big-endian words.
  __device__ unsigned* words(const Scan& scan) const {
    return (unsigned*)interval_ends(scan) + intervals_in(scan);
  }
};
