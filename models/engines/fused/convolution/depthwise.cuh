// A depthwise convolution or a pooling, from HEIGHT × WIDTH pixels to OUT_HEIGHT × OUT_WIDTH.
#include "../kernel/output.cuh"

enum { FILTER, MAX, AVERAGE };
constexpr int DW_TAPS = DW_KERNEL_HEIGHT * DW_KERNEL_WIDTH;
constexpr int FILTER_CHUNKS = DW_KIND == FILTER ? DW_TAPS + 1 : 0;  // the taps, then the bias

// One chunk's weights, PITCH apart. Up to 3×3 they stay in registers; more are read at each use.
template <int PITCH>
struct Filter {
  static constexpr bool HELD = DW_TAPS <= 9;
  const uint4* stored;
  Chunk held[10];

  __device__ Filter(const uint4* stored) : stored(stored) {
#pragma unroll
    for (int tap = 0; tap < (HELD ? FILTER_CHUNKS : 0); ++tap) held[tap].bits = stored[tap * PITCH];
  }
  __device__ Chunk operator[](int tap) const {
    return HELD ? held[HELD ? tap : 0] : Chunk(stored[tap * PITCH]);
  }
};

// The taps of a window along one axis that lie inside the image.
template <int TAPS, int DILATION, int SIZE>
__device__ __forceinline__ int taps_inside(int first) {
  int count = 0;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) count += unsigned(first + tap * DILATION) < SIZE;
  return count;
}

#ifdef FLOAT_SUMS
using Taps = Lanes;
constexpr bool RELU_IN_LAST_TAP = false;
__device__ __forceinline__ Chunk rounded(const Lanes& sums) { return narrow(sums); }

template <int PITCH>
__device__ __forceinline__ void add_tap(Lanes& sums, const Chunk& value, int tap,
                                        const Filter<PITCH>& filter) {
  const Lanes pixel = widen(value), weights = widen(filter[tap]);
  if (tap == 0) sums = widen(filter[DW_TAPS]);
#pragma unroll
  for (int lane = 0; lane < 8; ++lane)
    sums.lanes[lane] = fmaf(pixel.lanes[lane], weights.lanes[lane], sums.lanes[lane]);
}
#else
using Taps = Chunk;
constexpr bool RELU_IN_LAST_TAP = DW_KIND == FILTER && DW_LOW == 0;
__device__ __forceinline__ Chunk rounded(const Chunk& sums) { return sums; }

// Takes one more tap into `sums`. Sums are halves, which takes a third of float's instructions.
template <int PITCH>
__device__ __forceinline__ void add_tap(Chunk& sums, const Chunk& value, int tap,
                                        const Filter<PITCH>& filter) {
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    __half2& sum = sums.pairs[p];
    const __half2 pixel = value.pairs[p];
    if (DW_KIND == FILTER) {
      const __half2 weight = filter[tap].pairs[p], so_far = tap ? sum : filter[DW_TAPS].pairs[p];
      sum = tap == DW_TAPS - 1 && RELU_IN_LAST_TAP ? fma_relu(pixel, weight, so_far)
                                                   : __hfma2(pixel, weight, so_far);
    } else {
      sum = tap == 0 ? pixel : DW_KIND == MAX ? larger(sum, pixel) : __hadd2(sum, pixel);
    }
  }
}
#endif

// Writes one chunk of STRIP pixels, from `at` downwards; `at.y` is a multiple of STRIP.
// Chunk `origin` of `pixels` is that chunk of the input's pixel (0, 0).
// Going down a column loads each input row once, and keeps a warp's accesses side by side.
template <int ROW_PITCH, int PIXEL_PITCH, int PITCH, class Type>
__device__ __forceinline__ void filter_strip(const Type* pixels, int origin,
                                             const Filter<PITCH>& filter, const Position& at,
                                             const Inputs& inputs, uint4* output) {
  constexpr int LAST_TOP = (OUT_HEIGHT - 1) / STRIP * STRIP;
  constexpr int ROWS = (STRIP - 1) * DW_STRIDE_Y + (DW_KERNEL_HEIGHT - 1) * DW_DILATION_Y + 1;
  constexpr unsigned OUTSIDE = DW_KIND == MAX ? 0xFC00FC00 : 0;  // minus infinity, or zero
  const int first_y = at.y * DW_STRIDE_Y - DW_PAD_TOP, first_x = at.x * DW_STRIDE_X - DW_PAD_LEFT;
  const int corner = origin + first_y * ROW_PITCH + first_x * PIXEL_PITCH;

  Taps sums[STRIP];
#pragma unroll
  for (int index = 0; index < ROWS * DW_KERNEL_WIDTH; ++index) {
    // Row by row, few sums are open at a time. Column by column, few weights are.
    const int row = filter.HELD ? index / DW_KERNEL_WIDTH : index % ROWS;
    const int column = filter.HELD ? index % DW_KERNEL_WIDTH : index / ROWS;
    const int across = column * DW_DILATION_X;
    // The first half of each test is constant, and settles it for most taps.
    const bool inside =
        (row >= DW_PAD_TOP || first_y + row >= 0) &&
        (LAST_TOP * DW_STRIDE_Y - DW_PAD_TOP + row < HEIGHT || first_y + row < HEIGHT) &&
        (across >= DW_PAD_LEFT || first_x + across >= 0) &&
        ((OUT_WIDTH - 1) * DW_STRIDE_X - DW_PAD_LEFT + across < WIDTH || first_x + across < WIDTH);
    Chunk value(make_uint4(OUTSIDE, OUTSIDE, OUTSIDE, OUTSIDE));
    const int place = corner + row * ROW_PITCH + across * PIXEL_PITCH;
    if (inside) value.bits = load_halves(pixels, place).bits;
#pragma unroll
    for (int out = 0; out < STRIP; ++out) {
      const int down = row - out * DW_STRIDE_Y;
      const int tap = down / DW_DILATION_Y * DW_KERNEL_WIDTH + column;
      if (down < 0 || down % DW_DILATION_Y != 0 || tap >= DW_TAPS) continue;
      add_tap(sums[out], value, tap, filter);
      if (tap < DW_TAPS - 1 || (LAST_TOP + out >= OUT_HEIGHT && at.y + out >= OUT_HEIGHT)) continue;

      const int count =
          taps_inside<DW_KERNEL_HEIGHT, DW_DILATION_Y, HEIGHT>(first_y + out * DW_STRIDE_Y) *
          taps_inside<DW_KERNEL_WIDTH, DW_DILATION_X, WIDTH>(first_x);
      Chunk result = rounded(sums[out]);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        __half2& sum = result.pairs[p];
        if (DW_KIND == AVERAGE) sum = __hmul2(sum, __float2half2_rn(1.0f / count));
        sum = clamp_pair(sum, RELU_IN_LAST_TAP ? -HALF_MAX : DW_LOW, DW_HIGH);
      }
      finish(result, {at.image, at.y + out, at.x, at.chunk}, inputs, output);
    }
  }
}
