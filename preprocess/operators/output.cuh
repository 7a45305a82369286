// Normalises a pixel and stores it in the output's type and layout. A Program that includes this
// needs OUTPUT among its structs.
#include <cuda_fp16.h>

// `row` is where the pixel's row starts.
template <int CHANNELS>
__device__ __forceinline__ void store_pixel(const Output& output, char* row, int x,
                                            const float (&levels)[CHANNELS]) {
  char* pixel = row + x * output.pixel_stride;
  float values[4] = {};
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) values[c] = fmaf(levels[c], output.scale[c], output.bias[c]);
  if (output.four_halves) {
    const __half2 low = __floats2half2_rn(values[0], values[1]), high = __floats2half2_rn(values[2], 0.f);
    *(uint2*)pixel = make_uint2((const unsigned&)low, (const unsigned&)high);
    return;
  }
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) {
    char* element = pixel + c * output.channel_stride;
    if (output.item_bytes == 4) *(float*)element = values[c];
    else if (output.item_bytes == 2) *(__half*)element = __float2half_rn(values[c]);
    else *(unsigned char*)element = min(max(__float2int_rn(values[c]), 0), 255);
  }
}
