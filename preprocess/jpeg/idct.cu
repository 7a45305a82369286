// Stage 5: decodes each block's AC codes and transforms it. Coefficients never leave the chip.
#include "huffman.cuh"

// libjpeg-turbo's SIMD code adds pairs of dequantised and of half-transformed values in 16 bits.
// Within this bound that loses nothing; no encoder of 8-bit samples comes near it.
constexpr int BOUND = 1 << 14;

// The zig-zag index of the coefficient in a row and column.
constexpr __device__ int zigzag_of(int row, int column) {
  const int diagonal = row + column;
  if (diagonal > 7) return 63 - zigzag_of(7 - row, 7 - column);
  return diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
}

// libjpeg's accurate integer transform of x[0], x[STRIDE], ... in place, shifted after adding `bias`.
// Unsigned, because a block that is being flagged may overflow.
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

__device__ __forceinline__ unsigned pack_bytes(const int* levels) {
  unsigned word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= (unsigned)min(max(levels[i], 0), 255) << 8 * i;
  return word;
}

template <int INDEX = 0>
__device__ __forceinline__ void unzigzag(int* values, const short (*pairs)[GROUP_BLOCKS][2]) {
  constexpr int zigzag = zigzag_of(INDEX / 8, INDEX % 8);
  values[INDEX] = pairs[zigzag / 2][threadIdx.x][zigzag % 2];
  if constexpr (INDEX < 63) unzigzag<INDEX + 1>(values, pairs);
}

// A block owns a group of one component, a thread one 8×8 block of it in raster order.
extern "C" __global__ void __launch_bounds__(GROUP_BLOCKS)
    decode_blocks(const Batch* __restrict__ batch) {
  __shared__ __align__(16) unsigned short lookup[LOOKUP_ENTRIES];
  // In zig-zag order, and laid out so that each thread keeps to its own bank.
  __shared__ __align__(16) short pairs[32][GROUP_BLOCKS][2];
  __shared__ unsigned short quantiser[64];

  const Part component = part_of_block(*batch, GROUPS);
  const Jpeg& jpeg = component.jpeg();
  const Part scan{*batch, component.image, jpeg.scan_of[component.index]};
  const Huffman& table = component.coding().huffman[component.index][1];
  load_lookups(lookup, &table, 1);
  if (threadIdx.x < 64) {
    const unsigned char* source = component.file() + jpeg.quantiser_at[component.index];
    const int k = threadIdx.x;
    quantiser[k] = source[0] >> 4 ? source[1 + 2 * k] << 8 | source[2 + 2 * k] : source[1 + k];
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) ((uint4*)pairs)[i * GROUP_BLOCKS + threadIdx.x] = uint4{};
  if (is_flagged(component)) return;

  const unsigned across = jpeg.across[component.index], down = jpeg.down[component.index];
  const unsigned pitch = ((const Picture*)jpeg.picture)->pitch[component.index];
  const unsigned raster = (blockIdx.x - component.first(GROUPS)) * GROUP_BLOCKS + threadIdx.x;
  if (raster >= jpeg.mcus[scan.index] * across * down) return;
  const unsigned row = raster / (pitch / 8), column = raster % (pitch / 8);
  const unsigned mcu = row / down * (pitch / 8 / across) + column / across;
  const unsigned block = (mcu * down + row % down) * across + column % across;

  const unsigned restart = (mcu - mcu % jpeg.interval_mcus[scan.index]) * across * down;
  const unsigned short* dc_sums = component.dc_terms();
  const int dc = (short)(dc_sums[block] - (restart ? dc_sums[restart - 1] : 0)) * quantiser[0];
  pairs[0][threadIdx.x][0] = dc;
  unsigned magnitudes = (unsigned)dc + BOUND;  // stays under 2 × BOUND while all are in bounds

  BitReader reader(scan.words(), component.positions()[block]);
  Symbol symbol;
  int zigzag = 1;
  do {
    const unsigned window = reader.peek();
    symbol = {lookup[lookup_index(window)]};
    if (!symbol.packed) symbol = search(table.codes, window >> 16, true);
    reader.skip(symbol.length());
    zigzag += symbol.advance();
    if (zigzag <= 64) {
      const int k = zigzag - 1, coefficient = symbol.value(window) * quantiser[k];
      pairs[k / 2][threadIdx.x][k % 2] = coefficient;
      magnitudes |= (unsigned)coefficient + BOUND;
    }
  } while (zigzag < 64);
  const bool overruns = zigzag > 64 && symbol.advance() != END_OF_BLOCK;

  int values[64];
  unzigzag(values, pairs);
#pragma unroll
  for (int x = 0; x < 8; ++x) transform<8, 11>(values + x, 1 << 10);
#pragma unroll
  for (int i = 0; i < 64; ++i) magnitudes |= values[i] + BOUND;
  if (overruns || magnitudes >= 2 * BOUND) component.flag() = 1;

  unsigned char* target = (unsigned char*)batch->planes + component.first(GROUPS) * GROUP_PIXELS +
                          8ull * row * pitch + 8 * column;
#pragma unroll
  for (int y = 0; y < 8; ++y) {
    transform<1, 18>(values + 8 * y, (1 << 17) + (128 << 18));
    *(uint2*)(target + y * pitch) =
        make_uint2(pack_bytes(values + 8 * y), pack_bytes(values + 8 * y + 4));
  }
}
