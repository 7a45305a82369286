// Reading Huffman symbols from a destuffed scan.
#include "batch.cuh"

// A scan is cut into subsequences of at most this many bits, and more than 64 fewer.
constexpr int SUBSEQUENCE_BITS = 512;
constexpr int LONGEST_FLAT_MCU = 64;
static_assert(TILE_SUBSEQUENCES * (SUBSEQUENCE_BITS - LONGEST_FLAT_MCU) >= 8 * TILE_BYTES, "");

constexpr int END_OF_BLOCK = 64;
// The symbols of a stride before its last pass at most this many coefficients, so one that starts
// further than that from the end of a block stays inside it.
constexpr int STRIDE_REACH = 16;

// A symbol in 16 bits, as the lookup tables hold it.
struct Symbol {
  unsigned packed;

  __device__ static Symbol of(int length, int size, int advance) {
    return {(unsigned)(length | size << 5 | advance << 9)};
  }
  // No code is 17 bits long. It never ends a block in place of a DC code, and overruns in place of
  // an AC code.
  __device__ static Symbol invalid(bool ac) { return of(17, 0, ac ? END_OF_BLOCK + 1 : 1); }

  __device__ int length() const { return packed & 31; }     // the code and its value bits
  __device__ int size() const { return packed >> 5 & 15; }  // the value bits
  __device__ int advance() const { return packed >> 9; }    // coefficients passed

  // The signed value, from the 32 bits that start with the code.
  __device__ int value(unsigned bits) const {
    const int ones = (1 << size()) - 1, raw = __funnelshift_l(bits, 0, packed) & ones;
    return 2 * raw < ones ? raw - ones : raw;
  }
};

// The symbol whose code starts the 16-bit `window`.
__device__ __forceinline__ Symbol search(const Codes& codes, int window, bool ac) {
  const auto [length, symbol] = find_code(codes, window);
  const int size = symbol & 15, zeros = symbol >> 4;
  const int advance = !ac ? 1 : size || zeros == 15 ? zeros + 1 : END_OF_BLOCK;
  // Only samples of over 8 bits need AC values of over 10.
  const bool valid = window < codes.limit[16] && !(ac && size > 10);
  return valid ? Symbol::of(length + size, size, advance) : Symbol::invalid(ac);
}

__device__ __forceinline__ int lookup_index(unsigned bits) {
  const int by_all_16 = (int)(bits >> 16) + LONG_BASE + LONG_WINDOWS - 65536;
  return max((int)(bits >> (32 - SHORT_BITS)), by_all_16);
}

// Copies lookups into shared memory; the caller then waits at a barrier.
__device__ __forceinline__ void load_lookups(void* target, const void* source, int bytes) {
#pragma unroll 4
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) {
    ((uint4*)target)[i] = ((const uint4*)source)[i];
  }
}
