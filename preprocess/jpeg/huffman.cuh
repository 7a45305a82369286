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
  int length = 1;
#pragma unroll
  for (int step = 8; step; step /= 2) {
    if (window >= codes.limit[length + step - 1]) length += step;
  }
  const int symbol = codes.symbols[((window >> (16 - length)) + codes.offset[length]) & 255];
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

// A pointer to shared memory that the compiler has to keep in a register. For sm_90 it otherwise
// derives it anew in every turn of a loop, from a slow special register. All lanes call it.
template <class T>
__device__ __forceinline__ T* in_register(T* pointer) {
#ifdef __CUDA_ARCH__
  const unsigned address = __cvta_generic_to_shared(pointer);
  return (T*)__cvta_shared_to_generic(__shfl_sync(ALL_LANES, address, 0));
#else
  return pointer;
#endif
}

// Keeps three words in registers, so that no load but the lookup stands between one symbol and the
// next. It reads up to three words past the position.
struct BitReader {
  const unsigned* words;
  int position;  // may advance by at most 31 from one peek to the next
  int word;
  unsigned first, second, third;

  __device__ BitReader(const unsigned* words, int position)
      : words(words),
        position(position),
        word(position >> 5),
        first(words[word]),
        second(words[word + 1]),
        third(words[word + 2]) {}

  // The next 32 bits.
  __device__ unsigned peek() {
    const int before = word;
    word = position >> 5;
    if (word != before) first = second, second = third, third = words[word + 2];
    return __funnelshift_l(second, first, position);
  }
};
