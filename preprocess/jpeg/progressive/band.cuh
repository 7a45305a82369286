// Steps through the symbols of an AC scan. All lanes of a warp take the same steps, from tables
// that they fill together, so that a symbol costs one dependent load, or two in a refinement.
#include "image.cuh"

constexpr int WINDOW = 32 * 32;  // bits whose symbols are looked up at a time
constexpr int OVERHANG = 128;    // a symbol, a block's correction bits and a restart's padding
// Both advances pass the end of any band, so the innermost loop has one test.
constexpr int END_OF_BAND = 64, UNUSUAL = 128;
constexpr int ROW = 68;  // an odd number of words

struct alignas(16) BandTables {
  // Of the symbol that would start at each bit of the window: the zero coefficients that it passes
  // or sets, and its bits. UNUSUAL and 0 where it must be read the long way, and after the window.
  unsigned char advances[WINDOW + OVERHANG], lengths[WINDOW + OVERHANG];
  unsigned short steps[LOOKUP_ENTRIES];  // the same two, by a code's first bits
  // A row a block: the place in the band of its n-th zero coefficient, both counted from 1.
  unsigned char places[32 * ROW + UNUSUAL];
};

// What a lane learns of its block.
struct Walked {
  int start;                 // the bit, and perhaps IN_RUN
  unsigned long long marks;  // by place in the band: the coefficients that became nonzero
};

template <bool REFINES, bool MARKS>
struct BandWalker {
  BandTables& tables;
  const unsigned* words;
  const unsigned short* lookup;
  const Codes& codes;
  const int width;  // of the band
  int origin = 0;   // the bit at which the window starts
  int at = 0;       // from there
  int run = 0;      // blocks left in an end-of-band run

  __device__ __forceinline__ BandWalker(BandTables& tables, const unsigned* words,
                                        const unsigned short* lookup, const Codes& codes, int width)
      : tables(tables), words(words), lookup(lookup), codes(codes), width(width) {
#pragma unroll 4
    for (int i = threadIdx.x; i < LOOKUP_ENTRIES; i += 32) {
      const Symbol symbol{lookup[i]};
      const int advance = symbol.size() ? symbol.zeros() + 1 : END_OF_BAND;
      const bool usual = symbol.size() || (symbol.packed && !symbol.zeros());
      tables.steps[i] = usual ? advance | length_of(symbol) << 8 : UNUSUAL;
    }
    ((unsigned*)(tables.advances + WINDOW))[threadIdx.x] = UNUSUAL * 0x01010101u;
    ((unsigned*)(tables.lengths + WINDOW))[threadIdx.x] = 0;
    slide(0);
  }

  // By address, since the compiler would add the tables' to each index, and put the load off until
  // after the loop's test. Both lengthen the time from one symbol to the next.
#ifdef __CUDA_ARCH__
  const int base = __cvta_generic_to_shared(in_register(&tables));
  __device__ __forceinline__ int byte_at(int address) const {
    int byte;
    asm volatile("ld.volatile.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address) : "memory");
    return byte;
  }
#else
  const int base = 0;
  int byte_at(int address) const { return ((const unsigned char*)&tables)[address]; }
#endif

  static __device__ __forceinline__ int length_of(Symbol symbol) {
    return symbol.length() + symbol.size();
  }
  __device__ __forceinline__ int position() const { return origin + at; }

  // Moves the window on to the position. Past `stop`, what it holds does not matter.
  __device__ __forceinline__ void slide(int stop) {
    origin += at & ~31, at &= 31;
    const unsigned* own = words + (unsigned)min(origin, stop) / 32 + threadIdx.x;
    const unsigned high = __ldg(own), low = __ldg(own + 1);
    __syncwarp();
#pragma unroll 2
    for (int bit = 0; bit < 32; bit += 8) {
      const unsigned bits = __funnelshift_l(low, high, bit);
      unsigned pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = tables.steps[bits << 2 * i >> (32 - LOOKUP_BITS)] |
                   tables.steps[bits << (2 * i + 1) >> (32 - LOOKUP_BITS)] << 16;
      }
      const auto bytes = [&](int chosen) {
        return make_uint2(__byte_perm(pairs[0], pairs[1], chosen),
                          __byte_perm(pairs[2], pairs[3], chosen));
      };
      *(uint2*)(tables.advances + 32 * threadIdx.x + bit) = bytes(0x6420);
      *(uint2*)(tables.lengths + 32 * threadIdx.x + bit) = bytes(0x7531);
    }
    __syncwarp();
  }

  // Fills this lane's row of places. Gives the count of zeros with which its block must end.
  __device__ __forceinline__ int list_zeros(unsigned long long nonzero) {
    unsigned char* row = tables.places + ROW * threadIdx.x;
    int zeros = 0;
    __syncwarp();
    for (int base = 1; base < width; base += 8, nonzero >>= 8) {
      const unsigned listed = ~(unsigned)nonzero & ((1u << min(width - base, 8)) - 1);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (listed >> i & 1) row[++zeros] = base + i;
      }
    }
    row[++zeros] = width;
    __syncwarp();
    return zeros;
  }

  // Passes one block that has symbols, and gives its marks. Its places start at `row`; `limit` is
  // what list_zeros gave, and `corrections` the number of its nonzero coefficients.
  __device__ __forceinline__ unsigned long long pass_block(int row, int limit, int corrections,
                                                           int stop) {
    constexpr int LENGTHS = WINDOW + OVERHANG, PLACES = 2 * LENGTHS + 2 * LOOKUP_ENTRIES;
    const int first_zero = REFINES ? base + PLACES + row : 0;
    unsigned long long marks = 0;
    // Addresses in the tables. `coded` leaves out the correction bits, one for each coefficient
    // before the zero that is not one, and has first_zero added.
    int zero = first_zero, symbol_at = base + at, coded = symbol_at + first_zero;
    int advance = byte_at(symbol_at), length = byte_at(symbol_at + LENGTHS);
    limit += first_zero;
    for (;;) {
#pragma unroll 4
      for (;;) {
        zero += advance, coded += length;
        const int place = REFINES ? byte_at(zero) : zero;
        if (REFINES && zero >= limit) break;
        const int next = REFINES ? coded - zero + place : coded, coming = byte_at(next);
        length = byte_at(next + LENGTHS);
        if (!REFINES && zero >= limit) break;
        symbol_at = next, advance = coming;
        if (MARKS) marks ^= 1ULL << place;
      }
      if (__builtin_expect(advance != UNUSUAL, true)) break;

      zero -= UNUSUAL, at = symbol_at - base;
      if (at >= WINDOW) {
        coded -= at & ~31;
        slide(stop);
        symbol_at = base + at, advance = byte_at(symbol_at), length = byte_at(symbol_at + LENGTHS);
        continue;
      }
      const unsigned* word = words + (unsigned)min(position(), stop) / 32;
      const unsigned bits = __funnelshift_l(__ldg(word + 1), __ldg(word), at);
      const Symbol symbol = read_symbol(lookup, codes, bits);
      advance = symbol.zeros() + 1, length = length_of(symbol);
      if (symbol.ends_band()) {
        run = (1 << symbol.zeros()) + symbol.raw(bits, symbol.zeros()) - 1;
        advance = END_OF_BAND, coded += length + symbol.zeros();
        break;
      }
      // A run of 16 zeros sets nothing, so the mark that the loop will make is cancelled.
      if (MARKS && !symbol.size()) {
        const int last = min(zero + advance, limit);
        marks ^= 1ULL << (REFINES ? byte_at(last) : last);
      }
    }
    at = coded - first_zero - base + corrections;
    return advance == END_OF_BAND ? marks : marks ^ 1ULL << width;
  }

  // Passes `count` blocks. Each lane brings its block's nonzero coefficients, the band's first lowest.
  __device__ __forceinline__ Walked walk(int count, unsigned long long nonzero, int stop) {
    const int lane = threadIdx.x, corrections = __popcll(nonzero & ((1ULL << width) - 1));
    int through = corrections;  // of this lane's block and those before it
#pragma unroll
    for (int distance = 1; REFINES && distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ALL_LANES, through, distance);
      if (lane >= distance) through += earlier;
    }
    const int before = through - corrections;
    const int limit = REFINES && run < count ? list_zeros(nonzero) : width;

    Walked own{IN_RUN, 0};
    for (int block = 0; block < count;) {
      if (run) {
        const int skipped = min(run, count - block);
        if (REFINES) {
          at -= __shfl_sync(ALL_LANES, before, block);
          if (lane >= block) own.start = (position() + before) | IN_RUN;
          at += __shfl_sync(ALL_LANES, through, block + skipped - 1);
          if (at >= WINDOW) slide(stop);
        }
        run -= skipped, block += skipped;
        continue;
      }
      do {
        if (lane == block) own.start = position();
        const unsigned long long marks =
            REFINES ? pass_block(ROW * block, __shfl_sync(ALL_LANES, limit, block),
                                 __shfl_sync(ALL_LANES, corrections, block), stop)
                    : pass_block(0, width, 0, stop);
        if (MARKS && lane == block) own.marks = marks;
      } while (++block < count && !run);
    }
    return own;
  }
};
