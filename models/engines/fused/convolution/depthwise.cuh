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

constexpr unsigned OUTSIDE = DW_KIND == MAX ? 0xFC00FC00 : 0;  // minus infinity, or zero

#ifdef FLOAT_SUMS
using Taps = Lanes;
constexpr bool CLAMP_IN_LAST_TAP = false;
__device__ __forceinline__ Lanes as_taps(const Chunk& start) { return widen(start); }
__device__ __forceinline__ Chunk rounded(const Lanes& sums) { return narrow(sums); }

template <int PITCH>
__device__ __forceinline__ void add_tap(Lanes& sums, const Chunk& value, int tap,
                                        const Filter<PITCH>& filter) {
  const Lanes pixel = widen(value), weights = widen(filter[tap]);
#pragma unroll
  for (int lane = 0; lane < 8; ++lane)
    sums.lanes[lane] = fmaf(pixel.lanes[lane], weights.lanes[lane], sums.lanes[lane]);
}
#else
using Taps = Chunk;
// With DW_SHARES, the filter gives shares of an int8 target's range, whose ends are the clamp.
constexpr bool CLAMP_IN_LAST_TAP = DW_KIND == FILTER && (DW_LOW == 0 || DW_SHARES);
__device__ __forceinline__ Chunk as_taps(const Chunk& start) { return start; }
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
      const __half2 weight = filter[tap].pairs[p];
      sum = tap < DW_TAPS - 1 || !CLAMP_IN_LAST_TAP ? __hfma2(pixel, weight, sum)
            : DW_SHARES                             ? __hfma2_sat(pixel, weight, sum)
                                                    : fma_relu(pixel, weight, sum);
    } else {
      sum = tap == 0 ? pixel : DW_KIND == MAX ? larger(sum, pixel) : __hadd2(sum, pixel);
    }
  }
}
#endif

__device__ __forceinline__ void finish_taps(const Taps& sums, const Position& at,
                                            const Inputs& inputs, uint4* output) {
  Chunk result = rounded(sums);
  if (DW_SHARES) {
    store_shares(output, output_slot(at), result);
    return fill_spare_chunk(output_slot(at), output);
  }
  const int count =
      taps_inside<DW_KERNEL_HEIGHT, DW_DILATION_Y, HEIGHT>(at.y * DW_STRIDE_Y - DW_PAD_TOP) *
      taps_inside<DW_KERNEL_WIDTH, DW_DILATION_X, WIDTH>(at.x * DW_STRIDE_X - DW_PAD_LEFT);
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    __half2& sum = result.pairs[p];
    if (DW_KIND == AVERAGE) sum = __hmul2(sum, __float2half2_rn(1.0f / count));
    sum = clamp_pair(sum, CLAMP_IN_LAST_TAP ? -HALF_MAX : DW_LOW, DW_HIGH);
  }
  finish(result, at, inputs, output);
}

// Writes one chunk of STRIP pixels, from `at` downwards; `at.y` is a multiple of STRIP.
// Chunk `origin` of `pixels` is that chunk of the input's pixel (0, 0).
// Going down a column loads each input row once, and keeps a warp's accesses side by side.
template <int ROW_PITCH, int PIXEL_PITCH, int PITCH, class Type>
__device__ __forceinline__ void filter_strip(const Type* pixels, int origin,
                                             const Filter<PITCH>& filter, const Position& at,
                                             const Inputs& inputs, uint4* output) {
  constexpr int LAST_TOP = (OUT_HEIGHT - 1) / STRIP * STRIP;
  constexpr int ROWS = (STRIP - 1) * DW_STRIDE_Y + (DW_KERNEL_HEIGHT - 1) * DW_DILATION_Y + 1;
  // Row by row, few sums are open at a time. Column by column, few weights are. Past 5×5 the
  // columns stay a loop, since straight code would miss the instruction cache.
  constexpr bool BY_ROW = Filter<PITCH>::HELD, ROLLED = DW_TAPS > 25;
  constexpr int LINES = BY_ROW ? ROWS : DW_KERNEL_WIDTH, UNROLL = ROLLED ? 1 : LINES;
  const int first_y = at.y * DW_STRIDE_Y - DW_PAD_TOP, first_x = at.x * DW_STRIDE_X - DW_PAD_LEFT;
  const int corner = origin + first_y * ROW_PITCH + first_x * PIXEL_PITCH;
  const Chunk outside(make_uint4(OUTSIDE, OUTSIDE, OUTSIDE, OUTSIDE));

  Taps sums[STRIP];
  const auto end = [&](int out) {
    if (LAST_TOP + out < OUT_HEIGHT || at.y + out < OUT_HEIGHT)
      finish_taps(sums[out], {at.image, at.y + out, at.x, at.chunk}, inputs, output);
  };
#pragma unroll
  for (int out = 0; out < STRIP; ++out)
    sums[out] = as_taps(DW_KIND == FILTER ? filter[DW_TAPS] : outside);
#pragma unroll UNROLL
  for (int line = 0; line < LINES; ++line) {
#pragma unroll
    for (int index = 0; index < ROWS * DW_KERNEL_WIDTH / LINES; ++index) {
      const int row = BY_ROW ? line : index, column = BY_ROW ? index : line;
      const int across = column * DW_DILATION_X;
      // The first half of each test is constant, and settles it for most taps.
      const bool inside =
          (row >= DW_PAD_TOP || first_y + row >= 0) &&
          (LAST_TOP * DW_STRIDE_Y - DW_PAD_TOP + row < HEIGHT || first_y + row < HEIGHT) &&
          (across >= DW_PAD_LEFT || first_x + across >= 0) &&
          ((OUT_WIDTH - 1) * DW_STRIDE_X - DW_PAD_LEFT + across < WIDTH ||
           first_x + across < WIDTH);
      Chunk value = outside;
      if (inside) value = load_halves(pixels, corner + row * ROW_PITCH + across * PIXEL_PITCH);
#pragma unroll
      for (int out = 0; out < STRIP; ++out) {
        const int down = row - out * DW_STRIDE_Y, tap_row = down / DW_DILATION_Y;
        if (down < 0 || down % DW_DILATION_Y != 0 || tap_row >= DW_KERNEL_HEIGHT) continue;
        const int tap = tap_row * DW_KERNEL_WIDTH + column;
        add_tap(sums[out], value, tap, filter);
        if (!ROLLED && tap == DW_TAPS - 1) end(out);
      }
    }
  }
#pragma unroll
  for (int out = 0; out < ROLLED * STRIP; ++out) end(out);
}
