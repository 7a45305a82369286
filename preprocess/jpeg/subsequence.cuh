// Decoding one subsequence of a scan from a given state.
#include "huffman.cuh"

// A state packs what decoding needs at a subsequence's edge: the bits by which the last symbol
// ran over it, the zig-zag index << 8, and twice the block's place in the period << 16.
// 0 is the state at the start of a scan.
struct alignas(16) Subsequence {
  unsigned entry, exit;
  int blocks;  // that end in it
  int link;    // REPEAT; or while the scan is settled, the next one that is not, or 0 for none
};
static_assert(sizeof(Subsequence) + 2 * sizeof(int) == SUBSEQUENCE_BYTES, "see record.py");
constexpr int REPEAT = -1;

__device__ __forceinline__ Subsequence* subsequences_of(const Part& scan) {
  return (Subsequence*)scan.batch.subsequences + scan.first(TILES) * TILE_SUBSEQUENCES;
}

// Two ints a subsequence. Once the scan is settled, they start with the blocks that end before each.
__device__ __forceinline__ int* work_lists_of(const Part& scan) {
  return (int*)scan.batch.work_lists + 2 * scan.first(TILES) * TILE_SUBSEQUENCES;
}

// Words of shared memory for `count` subsequences, with what alignment and BitReader add.
constexpr __device__ int staged_words(int count) { return count * SUBSEQUENCE_BITS / 32 + 12; }

// The observer of a decoding that only looks for the exit state.
struct Unobserved {
  __device__ void interval_starts(int, int) {}
  __device__ void block_starts(Symbol, unsigned, int) {}
  __device__ void block_ends(int) {}
  __device__ void interval_ends() {}
};

struct ScanReader {
  const unsigned* words;
  const unsigned short* lookups;  // of each component, DC then AC, in shared memory
  const Huffman* tables;
  const int* interval_ends;
  int intervals, bits, subsequence_bits, subsequences, period;
  unsigned order;

  // All threads call it, and then wait at a barrier.
  __device__ __forceinline__ ScanReader(const Part& scan, unsigned short* shared_lookups)
      : words(scan.words()),
        lookups(shared_lookups),
        tables(scan.coding().huffman[0]),
        interval_ends(scan.interval_ends()),
        intervals(scan.jpeg().work[INTERVALS][scan.index]),
        bits(scan.coding().bits[scan.index]),
        subsequence_bits(scan.coding().subsequence_bits[scan.index]),
        subsequences((bits + subsequence_bits - 1) / subsequence_bits),
        period(scan.coding().period[scan.index]),
        order(scan.jpeg().order[scan.index]) {
    load_lookups(shared_lookups, tables, scan.jpeg().across[1] ? 6 : 2);
  }

  // Reads subsequences `first` to before `last` from shared memory from now on. All threads call
  // it, and then wait at a barrier.
  __device__ __forceinline__ void stage(unsigned* shared_words, int first, int last) {
    const int from = first * subsequence_bits / 128;
    const int to = min(last * subsequence_bits, bits) / 128 + 2;
#pragma unroll 4
    for (int i = from + threadIdx.x; i < to; i += blockDim.x) {
      ((uint4*)shared_words)[i - from] = ((const uint4*)words)[i];
    }
    words = shared_words;
    origin = 128 * from;
  }
  int origin = 0;  // the bit of the scan at which `words` starts

  // The restart interval that holds a bit of the scan.
  __device__ __forceinline__ int interval_at(int bit) const {
    int low = 0, high = intervals - 1;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (interval_ends[middle] > bit) high = middle; else low = middle + 1;
    }
    return low;
  }

  // Decodes the symbols that start in subsequence `index`. From a wrong entry they are nonsense,
  // but each takes at least a bit and nothing is indexed by them. An interval's padding is all
  // ones, which no code is, so it ends no block.
  template <class Observer>
  __device__ __forceinline__ Subsequence decode(int index, unsigned entry,
                                                Observer&& observer) const {
    const int start = index * subsequence_bits - origin, end = start + subsequence_bits;
    int position = start + (entry & 255), zigzag = entry >> 8 & 255, place = entry >> 16;
    int blocks = 0;
    for (int interval = interval_at(start + origin), previous_end = -1;;) {
      const int interval_end = (intervals > 1 ? interval_ends[interval] : bits) - origin;
      const int stop = min(end, interval_end);
      observer.interval_starts(interval, interval_end);
      const auto dc_table = [&](int at) { return (int)(order >> at & 3) * 2 * LOOKUP_ENTRIES; };
      int ac_table = dc_table(place) + LOOKUP_ENTRIES, table = zigzag ? ac_table : dc_table(place);
      BitReader reader(words, position);
      while (reader.position < stop) {
        const unsigned window = reader.peek();
        Symbol symbol{lookups[table + lookup_index(window)]};
        const int next_place = place + 2 == 2 * period ? 0 : place + 2;
        if (!symbol.packed) {
          symbol = search(tables[table / LOOKUP_ENTRIES].codes, window >> 16, zigzag);
        }
        reader.skip(symbol.length());
        if (!zigzag) observer.block_starts(symbol, window, reader.position);
        zigzag += symbol.advance();
        table = ac_table;
        if (zigzag >= 64) {
          observer.block_ends(reader.position);
          zigzag = 0, place = next_place, ++blocks;
          table = dc_table(place), ac_table = table + LOOKUP_ENTRIES;
        }
      }
      if (interval_end > end) {
        return {entry, (unsigned)(reader.position - end | zigzag << 8 | place << 16), blocks};
      }
      observer.interval_ends();
      // An interval with no data is an error, and a file may hold millions.
      const bool is_empty = interval_end == previous_end;
      if (++interval == intervals || interval_end == end || is_empty) return {entry, 0, blocks};
      position = previous_end = interval_end, zigzag = place = 0;
    }
  }
};
