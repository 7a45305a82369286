// Decoding one subsequence of a scan from a given state.
#include "huffman.cuh"

// A state packs what decoding needs at a subsequence's edge: the bits by which the last stride
// ran over it, the zig-zag index << 8, and the block's place in the period << 16.
// 0 is the state at the start of a scan.
struct alignas(16) Subsequence {
  unsigned entry, exit;
  int blocks;  // that end in it
  int link;    // REPEAT; or while the scan is settled, the next one that is not, or 0 for none
};
static_assert(sizeof(Subsequence) + 2 * sizeof(int) == SUBSEQUENCE_BYTES, "see record.py");
constexpr int REPEAT = -1;
constexpr unsigned NO_STATE = ~0u;

__device__ __forceinline__ Subsequence* subsequences_of(const Part& scan) {
  return (Subsequence*)scan.batch.subsequences + scan.first(TILES) * TILE_SUBSEQUENCES;
}

// What a tile's subsequences come to. It takes the place of destuffing's Summary.
struct alignas(16) Tile {
  unsigned entry, exit;  // the exit is no state if the tile has repeats
  int blocks, blocks_before;
};
static_assert(sizeof(Tile) == SUMMARY_BYTES, "see record.py");

// Two ints a subsequence. Once the scan is settled, they start with the blocks that end before
// each, less its tile's blocks_before.
__device__ __forceinline__ int* work_lists_of(const Part& scan) {
  return (int*)scan.batch.work_lists + 2 * scan.first(TILES) * TILE_SUBSEQUENCES;
}

__device__ __forceinline__ int subsequences_in(const Part& scan) {
  const int length = scan.coding().subsequence_bits[scan.index];
  return (scan.coding().bits[scan.index] + length - 1) / length;
}

// Words of shared memory for `count` subsequences, with what alignment and BitReader add.
constexpr __device__ int staged_words(int count) { return count * SUBSEQUENCE_BITS / 32 + 12; }

// The observer of a decoding that only looks for the exit state.
struct Unobserved {
  __device__ void interval_starts(int, int) {}
  __device__ void block_ends(int, int) {}
  __device__ void interval_ends(int) {}
};

struct ScanReader {
  const unsigned* words;
  const Lookups* lookups;  // in shared memory
  const Coding& coding;
  const int* interval_ends;
  int intervals, bits, subsequence_bits, subsequences, period;
  unsigned sets;  // the table set at each place in the period, two bits each from the lowest

  // All threads call it, and then wait at a barrier.
  __device__ __forceinline__ ScanReader(const Part& scan, Lookups* shared_lookups)
      : words(scan.words()),
        lookups(in_register(shared_lookups)),
        coding(scan.coding()),
        interval_ends(scan.interval_ends()),
        intervals(scan.jpeg().work[INTERVALS][scan.index]),
        bits(coding.bits[scan.index]),
        subsequence_bits(coding.subsequence_bits[scan.index]),
        subsequences(subsequences_in(scan)),
        period(coding.period[scan.index]) {
    const int count = scan.jpeg().table_sets;
    load_lookups(shared_lookups, coding.lookups, count * sizeof(Lookups));
    sets = scan.jpeg().order[scan.index] & ((1u << 2 * period) - 1);
    if (count < 3) sets = (sets | sets >> 1) & 0x55555555;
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
    words = in_register(shared_words);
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
  // but each takes at least a bit and nothing is indexed by them. The observer is told how many
  // blocks have ended in the subsequence so far.
  template <class Observer>
  __device__ __forceinline__ Subsequence decode(int index, unsigned entry,
                                                Observer&& observer) const {
    const int start = index * subsequence_bits - origin, end = start + subsequence_bits;
    int position = start + (entry & 255), zigzag = entry >> 8 & 255, place = entry >> 16;
    int blocks = 0;
    for (int interval = interval_at(start + origin), previous_end = -1;;) {
      const int interval_end = (intervals > 1 ? interval_ends[interval] : bits) - origin;
      observer.interval_starts(interval, blocks);
      BitReader reader(words, position);
      const int before = blocks;
      decode_until(min(end, interval_end), reader, zigzag, place, blocks, observer);
      // A block that reaches into the next interval is made of padding, or is cut short.
      if (reader.position > interval_end && !zigzag && blocks > before) --blocks;
      if (interval_end > end) {
        place = (unsigned)(place + blocks - before) % period;
        return {entry, (unsigned)(reader.position - end | zigzag << 8 | place << 16), blocks};
      }
      observer.interval_ends(blocks);
      // An interval with no data is an error, and a file may hold millions.
      const bool is_empty = interval_end == previous_end;
      if (++interval == intervals || interval_end == end || is_empty) return {entry, 0, blocks};
      position = previous_end = interval_end, zigzag = place = 0;
    }
  }

  // The decoder's innermost loop, whose length from one lookup to the next sets a photo's latency.
  template <class Observer>
  __device__ __forceinline__ void decode_until(int stop, BitReader& reader, int& zigzag, int place,
                                               int& blocks, Observer& observer) const {
    const auto ac_lookup = [&] {
      return (zigzag < 64 - STRIDE_REACH ? AC_STRIDES : AC_SYMBOLS) * LOOKUP_BYTES;
    };
    // `coming` is `sets` turned so that the next block's is lowest.
    const unsigned last_place = 1u << 2 * (period - 1);
    unsigned coming = (sets >> 2 * place | sets << 2 * (period - place)) & (4 * last_place - 1);
    const auto next_set = [&] {
      const unsigned set = coming & 3;
      coming = (coming >> 2) + set * last_place;
      return set * (unsigned)sizeof(Lookups);
    };
    unsigned set = next_set(), lookup = set + (zigzag ? ac_lookup() : 0);  // in bytes
    const auto take = [&](Symbol symbol) {
      reader.position += symbol.length();
      zigzag += symbol.advance();
      lookup = set + ac_lookup();
      if (zigzag >= 64) {
        observer.block_ends(blocks++, reader.position);
        zigzag = 0;
        lookup = set = next_set();
      }
    };
    while (reader.position < stop) {
      // An entry of 0 moves nothing, and is seen to outside the loop, which then needs no branch.
      Symbol symbol;
      do {
        symbol = {((unsigned short*)((char*)lookups + lookup))[lookup_index(reader.peek())]};
        take(symbol);
      } while (reader.position < stop && symbol.packed);
      if (symbol.packed) break;
      const Codes& codes = coding.codes[set / sizeof(Lookups)][zigzag ? AC : DC];
      take(search(codes, reader.peek() >> 16, zigzag));
    }
  }
};
