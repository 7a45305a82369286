// Checks the Huffman tables and builds their lookups.
#include "default_tables.cuh"
#include "huffman.cuh"

constexpr int NO_CODE = 1000;

// The inverse of lookup_index. 0 where the index holds too few bits to decide.
__device__ unsigned entry(const Codes& codes, bool ac, int index) {
  const bool is_short = index < LONG_BASE;
  const int window = is_short ? index << (16 - SHORT_BITS)
                              : min(index - LONG_BASE - LONG_WINDOWS + 65536, 65535);
  const bool decided = !is_short || window < codes.limit[SHORT_BITS] || window >= codes.limit[16];
  return decided ? search(codes, window, ac).packed : 0;
}

// The symbol at a lookup index, and the AC symbols after it whose codes the index holds whole.
__device__ unsigned stride(Symbol sum, const unsigned short* ac_lookup, int index) {
  while (sum.packed && sum.length() < SHORT_BITS && sum.advance() <= STRIDE_REACH &&
         index < LONG_BASE) {
    const int rest = index << sum.length() & ((1 << SHORT_BITS) - 1);
    const Symbol next{rest < LONG_BASE ? ac_lookup[rest] : 0u};
    if (!next.packed || sum.length() + next.length() - next.size() > SHORT_BITS) break;
    sum = Symbol::of(sum.length() + next.length(), 0, sum.advance() + next.advance());
  }
  return sum.packed;
}

// A block owns a table set; a thread owns a symbol of each of the image's tables, then entries of
// the set's lookups. The first set's block also starts the image's flag and the rest of its Coding.
__device__ __forceinline__ void build_tables(const Part& image) {
  __shared__ Codes codes[6];
  __shared__ unsigned short ac_lookup[LOOKUP_ENTRIES];
  __shared__ int symbols[6];
  __shared__ int zero_bits[6];  // the code length of "no change" in DC, of "end of block" in AC
  __shared__ unsigned unlike;   // bit c: component c's tables differ from the next one's

  const int set = image.index;
  if (set >= image.jpeg().table_sets) return;
  const Jpeg& jpeg = image.jpeg();
  const int components = jpeg.across[1] ? 3 : 1, tables = 2 * components;
  const auto source = [&](int table) {
    const unsigned at = jpeg.table_at[table / 2][table % 2];
    return at < 2 ? DEFAULT_TABLES[table % 2 * 2 + at] : image.file() + at;
  };

  bool sound = true;
  if (threadIdx.x < tables) {
    sound = assign_codes(source(threadIdx.x), codes[threadIdx.x], symbols[threadIdx.x]);
    zero_bits[threadIdx.x] = NO_CODE;
    if (threadIdx.x == 0) unlike = 0;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tables * 256; i += DESTUFF_THREADS) {
    const int table = i / 256, index = i % 256;
    const int symbol = index < symbols[table] ? source(table)[16 + index] : 0;
    codes[table].symbols[index] = symbol;
    sound &= table % 2 || symbol < 16;
    if (index < symbols[table] && symbol == 0) {
      int length = 1;
      while (index >= (codes[table].limit[length] >> (16 - length)) + codes[table].offset[length]) {
        ++length;
      }
      atomicMin(&zero_bits[table], length);
    }
  }
  sound = __syncthreads_and(sound);
  if (!set && !threadIdx.x) image.flag() = !sound;
  if (!sound) return;

  Coding& coding = image.coding();
  for (int i = threadIdx.x; i < LOOKUP_ENTRIES; i += DESTUFF_THREADS) {
    ac_lookup[i] = entry(codes[2 * set + AC], true, i);
  }
  constexpr int WORDS = sizeof(Codes) / 4;
  for (int i = threadIdx.x; !set && i < tables * WORDS; i += DESTUFF_THREADS) {
    const int table = i / WORDS, word = ((const int*)&codes[table])[i % WORDS];
    ((int*)coding.codes)[i] = word;
    if (word != ((const int*)&codes[(table + 2) % tables])[i % WORDS]) {
      atomicOr(&unlike, 1u << table / 2);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < LOOKUP_ENTRIES; i += DESTUFF_THREADS) {
    const Symbol dc{entry(codes[2 * set + DC], false, i)}, ac{ac_lookup[i]};
    auto& lookups = coding.lookups[set].entries;
    lookups[FIRST_STRIDES][i] = stride(dc, ac_lookup, i);
    lookups[AC_SYMBOLS][i] = ac.packed;
    lookups[AC_STRIDES][i] = stride(ac, ac_lookup, i);
  }
  if (set) return;

  const int scan = threadIdx.x;
  if (threadIdx.x < 3) coding.chunks_done[threadIdx.x] = 0;
  if (scan >= jpeg.scans) return;
  int flat_bits = 0;
  bool mixed = false;
  for (int block = 0, previous = jpeg.order[scan] & 3; block < jpeg.mcu_blocks[scan]; ++block) {
    const int component = jpeg.order[scan] >> 2 * block & 3;
    flat_bits += zero_bits[2 * component] + zero_bits[2 * component + 1];
    mixed |= component != previous && unlike >> (component == previous + 1 ? previous : 2) & 1;
    previous = component;
  }
  // Where all blocks use the same tables, the bits cannot tell a block's place in the MCU, so
  // that must be no part of the state that subsequences agree on.
  coding.period[scan] = mixed ? jpeg.mcu_blocks[scan] : 1;
  // A whole number of flat MCUs, so that the subsequences of a flat area are all alike.
  coding.subsequence_bits[scan] =
      SUBSEQUENCE_BITS - (flat_bits <= LONGEST_FLAT_MCU ? SUBSEQUENCE_BITS % flat_bits : 0);
}
