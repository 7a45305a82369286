// Stage 6: decodes each block's AC codes and transforms it. Coefficients never leave the chip.
#include "huffman.cuh"
#include "transform.cuh"

// A thread's coefficients in shared memory: a word holds two neighbours of a row, and each thread
// keeps to its own bank. The last word takes what falls beyond the block, which spares a branch.
using Coefficients = short[32 + 1][GROUP_BLOCKS][2];
constexpr int PAIR_BYTES = 4 * GROUP_BLOCKS;
// The bits of a coefficient's byte offset that put it in the last four rows or columns.
constexpr unsigned FINE_DETAIL = (16 + 2) * PAIR_BYTES;

template <int SIDE>
__device__ __forceinline__ bool write_block(const Coefficients& pairs, bool check,
                                            unsigned char* target, unsigned pitch) {
  int values[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    values[i] = i / 8 < SIDE && i % 8 < SIDE ? pairs[i / 2][threadIdx.x][i % 2] : 0;
  }
  return write_samples<SIDE>(values, check, target, pitch);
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
    steps[k] = make_uint2(quantiser_step(source, k), natural / 2 * PAIR_BYTES + natural % 2 * 2);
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
    sound &= write_block<8>(pairs, check, target, pitch);
  } else {
    sound &= write_block<4>(pairs, check, target, pitch);
  }
  if (!sound) component.flag() = 1;
}
