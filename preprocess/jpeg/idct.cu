// Stage 6: decodes each block's AC codes and transforms it. Coefficients never leave the chip.
#include "../pack.cuh"
#include "huffman.cuh"

// libjpeg-turbo's SIMD code adds pairs of dequantised and of half-transformed values in 16 bits.
// Within this bound that loses nothing. Of 8-bit samples, even the sum of a block's magnitudes is
// under half of it before quantising, which cannot double one.
constexpr int BOUND = 1 << 14;

// The first pass multiplies the sum of its inputs' magnitudes by less than 6.
constexpr int SURELY_IN_BOUND = BOUND / 6;

// The row × 8 + column of each coefficient, in the order of the stream.
__device__ const unsigned char ZIGZAG[64] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

// A thread's coefficients in shared memory: a word holds two neighbours of a row, and each thread
// keeps to its own bank. The last word takes what falls beyond the block, which spares a branch.
using Coefficients = short[32 + 1][GROUP_BLOCKS][2];
constexpr int PAIR_BYTES = 4 * GROUP_BLOCKS;
// The bits of a coefficient's byte offset that put it in the last four rows or columns.
constexpr unsigned FINE_DETAIL = (16 + 2) * PAIR_BYTES;

// libjpeg's accurate integer transform of x[0], x[STRIDE], ... in place, shifted after adding
// `bias`. Unsigned, because a block that is being flagged may overflow.
template <int STRIDE, int SHIFT>
__device__ __forceinline__ void transform(int* values, unsigned bias) {
  unsigned x[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = values[i * STRIDE];
  const unsigned rotated = 4433 * (x[2] + x[6]);
  const unsigned outer = rotated + 6270 * x[2], inner = rotated - 15137 * x[6];
  const unsigned sum = 8192 * (x[0] + x[4]) + bias, difference = 8192 * (x[0] - x[4]) + bias;
  const unsigned even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
  const unsigned all = 9633 * (x[1] + x[3] + x[5] + x[7]);
  const unsigned a = -7373u * (x[1] + x[7]), b = -20995u * (x[3] + x[5]);
  const unsigned c = all - 16069 * (x[3] + x[7]), d = all - 3196 * (x[1] + x[5]);
  const unsigned odd[4] = {12299 * x[1] + a + d, 25172 * x[3] + b + c, 16819 * x[5] + b + d,
                           2446 * x[7] + a + c};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i * STRIDE] = (int)(even[i] + odd[i]) >> SHIFT;
    values[(7 - i) * STRIDE] = (int)(even[i] - odd[i]) >> SHIFT;
  }
}

// Writes the samples of a block whose coefficients lie in its first SIDE rows and columns. False
// if `check` finds it out of bounds.
template <int SIDE>
__device__ __forceinline__ bool write_samples(const Coefficients& pairs, bool check,
                                              unsigned char* target, unsigned pitch) {
  int values[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    values[i] = i / 8 < SIDE && i % 8 < SIDE ? pairs[i / 2][threadIdx.x][i % 2] : 0;
  }
#pragma unroll
  for (int x = 0; x < SIDE; ++x) transform<8, 11>(values + x, 1 << 10);
  unsigned magnitudes = 0;
  if (check) {
#pragma unroll
    for (int i = 0; i < 64; ++i) magnitudes |= values[i] + BOUND;
  }
#pragma unroll
  for (int y = 0; y < 8; ++y, target += pitch) {
    transform<1, 18>(values + 8 * y, (1 << 17) + (128 << 18));
    *(uint2*)target = make_uint2(pack_bytes(values + 8 * y), pack_bytes(values + 8 * y + 4));
  }
  return magnitudes < 2 * BOUND;
}

// A block owns a group of one component, a thread one 8×8 block of it in the scan's order.
extern "C" __global__ void __launch_bounds__(GROUP_BLOCKS, 6)
    decode_blocks(const __grid_constant__ Batch batch) {
  __shared__ __align__(16) unsigned short lookup[LOOKUP_ENTRIES];
  __shared__ __align__(16) Coefficients pairs;
  __shared__ uint2 steps[128];  // by zig-zag index: the quantiser's step, and the byte offset

  const Part component = part_of(batch, GROUPS, blockIdx.x);
  const Jpeg& jpeg = component.jpeg();
  const Coding& coding = component.coding();
  const Part scan{batch, component.image, jpeg.scan_of[component.index]};
  const unsigned across = jpeg.across[component.index], down = jpeg.down[component.index];
  const unsigned mcus = jpeg.mcus[scan.index], interval_mcus = jpeg.interval_mcus[scan.index];
  // Spare threads repeat the last block, so that warps stay whole.
  const unsigned owned = (blockIdx.x - component.first(GROUPS)) * GROUP_BLOCKS + threadIdx.x;
  const unsigned block = min(owned, mcus * across * down - 1), mcu = block / (across * down);

  const int2* heads = component.block_heads();
  const auto dc_sum = [&](unsigned at) -> unsigned {
    return (unsigned)heads[at].y + component.chunk_sums()[at / CHUNK_BLOCKS];
  };
  const int position = heads[block].x;
  unsigned level = dc_sum(block);
  if (mcu >= interval_mcus) level -= dc_sum((mcu - mcu % interval_mcus) * across * down - 1);

  load_lookups(lookup, coding.lookups[component.table_set()].entries[AC_SYMBOLS], LOOKUP_BYTES);
  if (threadIdx.x < 64) {
    const unsigned char* source = component.file() + jpeg.table_at[component.index][QUANTISER];
    const int k = threadIdx.x, natural = ZIGZAG[k];
    const int step = source[0] >> 4 ? source[1 + 2 * k] << 8 | source[2 + 2 * k] : source[1 + k];
    steps[k] = make_uint2(step, natural / 2 * PAIR_BYTES + natural % 2 * 2);
    steps[64 + k] = make_uint2(0, 32 * PAIR_BYTES);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) ((uint4*)pairs)[i * GROUP_BLOCKS + threadIdx.x] = uint4{};
  if (is_flagged(component)) return;

  // libjpeg keeps the DC level in 16 bits.
  const int dc = (short)level * (int)steps[0].x;
  pairs[0][threadIdx.x][0] = dc;
  unsigned total = min(abs(dc), BOUND), offsets = 0;  // 63 magnitudes of 26 bits cannot wrap it
  BitReader reader(scan.words(), position);
  const unsigned short* symbols = in_register(lookup);
  const uint2* step_at = in_register(steps);
  Symbol symbol;
  int zigzag = 0;
  const auto take = [&](unsigned window) {
    reader.position += symbol.length();
    zigzag += symbol.advance();
    const uint2 step = step_at[zigzag];
    const int coefficient = symbol.value(window) * (int)step.x;
    if (symbol.packed) *(short*)((char*)pairs[0][threadIdx.x] + step.y) = coefficient;
    total += abs(coefficient), offsets |= step.y;
  };
  do {
    // An entry of 0 moves nothing, and is seen to outside the loop.
    do {
      const unsigned window = reader.peek();
      symbol = {symbols[lookup_index(window)]};
      take(window);
    } while (zigzag < 63 && symbol.packed);
    if (symbol.packed) break;
    const unsigned window = reader.peek();
    symbol = search(coding.codes[component.table_set()][AC], window >> 16, true);
    take(window);
  } while (zigzag < 63);
  bool sound = total < BOUND && (zigzag == 63 || symbol.advance() == END_OF_BLOCK);

  const unsigned pitch = ((const Picture*)jpeg.picture)->pitch[component.index];
  const unsigned columns = jpeg.mcu_columns[scan.index], own = block - mcu * across * down;
  const unsigned own_row = (own >= across) + (own >= 2 * across) + (own >= 3 * across);
  const unsigned row = mcu / columns * down + own_row;
  const unsigned column = (mcu % columns - own_row) * across + own;
  unsigned char* target = (unsigned char*)batch.planes + component.first(GROUPS) * GROUP_PIXELS +
                          8ull * row * pitch + 8 * column;
  const bool check = __any_sync(ALL_LANES, total > SURELY_IN_BOUND);
  if (__any_sync(ALL_LANES, offsets & FINE_DETAIL)) {
    sound &= write_samples<8>(pairs, check, target, pitch);
  } else {
    sound &= write_samples<4>(pairs, check, target, pitch);
  }
  if (!sound) component.flag() = 1;
}
