// A 3×3 depthwise convolution from HEIGHT × WIDTH pixels to DW_HEIGHT × DW_WIDTH.
#include "chunk.cuh"

constexpr int FILTER_CHUNKS = 10;  // nine taps, then the bias

// Writes one chunk of STRIP pixels, from (top, x) downwards; `top` is a multiple of STRIP.
// `pixels[origin]` is that chunk of the input's pixel (0, 0), and `target` of the output's.
// Going down a column loads each input row once, and keeps a warp's accesses side by side.
// Nine terms are summed in half precision, which takes a third of float's instructions.
template <int ROW_PITCH, int PIXEL_PITCH>
__device__ __forceinline__ void filter_strip(const uint4* pixels, int origin,
                                             const Chunk (&filter)[FILTER_CHUNKS], int top, int x,
                                             uint4* target) {
  constexpr int LAST_TOP = (DW_HEIGHT - 1) / STRIP * STRIP;
  const int first_y = top * DW_STRIDE - DW_PAD_TOP, first_x = x * DW_STRIDE - DW_PAD_LEFT;
  const int corner = origin + first_y * ROW_PITCH + first_x * PIXEL_PITCH;
  target += (top * DW_WIDTH + x) * CHUNKS;

  Chunk sums[STRIP];
#pragma unroll
  for (int row = 0; row < (STRIP - 1) * DW_STRIDE + 3; ++row) {
    // The first half of each test is constant, and settles it for most taps.
    const bool row_inside =
        (row >= DW_PAD_TOP || first_y + row >= 0) &&
        (LAST_TOP * DW_STRIDE - DW_PAD_TOP + row < HEIGHT || first_y + row < HEIGHT);
#pragma unroll
    for (int column = 0; column < 3; ++column) {
      const bool inside =
          row_inside && (column >= DW_PAD_LEFT || first_x + column >= 0) &&
          ((DW_WIDTH - 1) * DW_STRIDE - DW_PAD_LEFT + column < WIDTH || first_x + column < WIDTH);
      Chunk value(make_uint4(0, 0, 0, 0));
      if (inside) value.bits = pixels[corner + row * ROW_PITCH + column * PIXEL_PITCH];
#pragma unroll
      for (int out = 0; out < STRIP; ++out) {
        const int tap = (row - out * DW_STRIDE) * 3 + column;
        if (tap < 0 || tap > 8) continue;
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          const __half2 so_far = tap == 0 ? filter[9].pairs[p] : sums[out].pairs[p];
          const __half2 pixel = value.pairs[p], weight = filter[tap].pairs[p];
          sums[out].pairs[p] =
              tap < 8       ? __hfma2(pixel, weight, so_far)
              : DW_LOW == 0 ? clamp_pair(__hfma2_relu(pixel, weight, so_far), -HALF_MAX, DW_HIGH)
                            : clamp_pair(__hfma2(pixel, weight, so_far), DW_LOW, DW_HIGH);
        }
        if (tap == 8 && (LAST_TOP + out < DW_HEIGHT || top + out < DW_HEIGHT)) {
          target[out * DW_WIDTH * CHUNKS] = sums[out].bits;
        }
      }
    }
  }
}
