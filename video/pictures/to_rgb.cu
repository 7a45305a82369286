// Turns decoded YUV frames into dense, upright RGB with square pixels. Chroma is repeated, not
// interpolated, as in FFmpeg's conversion on the CPU. Of a 16-bit sample only the top byte is read.

__device__ __forceinline__ unsigned level(float value) {
  return (unsigned)(fminf(fmaxf(value, 0.0f), 255.0f) + 0.5f);
}

// Y, U and V of the stored pixel (x, y).
__device__ __forceinline__ float3 samples_at(const YuvFrame& frame, int x, int y) {
  const int top = frame.sample_bytes - 1;
  const int row = min((y >> frame.chroma_shift[1]) + frame.chroma_rows[0], frame.chroma_rows[1]);
  const int at = row * frame.chroma_pitch + (x >> frame.chroma_shift[0]) * frame.chroma_bytes + top;
  return make_float3(
      __ldg((const unsigned char*)frame.planes[0] +
            (y * frame.luma_pitch + x * frame.sample_bytes + top)),
      __ldg((const unsigned char*)frame.planes[1] + at),
      __ldg((const unsigned char*)frame.planes[2] + at));
}

// The same in a row that is stretched to square pixels, by a Catmull-Rom spline. Linear
// interpolation would blur small objects enough to lose a fifth of them.
__device__ __forceinline__ float3 stretched_samples_at(const YuvFrame& frame, int x, int y) {
  if (frame.stored_per_pixel == 1.0f) return samples_at(frame, x, y);
  const float at = (x + 0.5f) * frame.stored_per_pixel - 0.5f, before = floorf(at);
  float3 sum = make_float3(0, 0, 0);
#pragma unroll
  for (int tap = -1; tap <= 2; ++tap) {
    const float d = fabsf(before + tap - at);
    const float weight = tap == 0 || tap == 1 ? (1.5f * d - 2.5f) * d * d + 1
                                              : ((2.5f - 0.5f * d) * d - 4) * d + 2;
    const float3 each = samples_at(frame, min(max((int)before + tap, 0), frame.last_column), y);
    sum = make_float3(sum.x + weight * each.x, sum.y + weight * each.y, sum.z + weight * each.z);
  }
  return sum;
}

// Red is in the lowest byte.
__device__ __forceinline__ unsigned colour_at(const YuvFrame& frame, int upright_x, int upright_y) {
  const int x = frame.turned_x[0] + frame.turned_x[1] * upright_x + frame.turned_x[2] * upright_y;
  const int y = frame.turned_y[0] + frame.turned_y[1] * upright_x + frame.turned_y[2] * upright_y;
  const float3 samples = stretched_samples_at(frame, x, y);
  const float grey = (samples.x - frame.black) * frame.luma_gain;
  const float u = samples.y - 128.0f, v = samples.z - 128.0f;
  return level(grey + frame.red_per_v * v) |
         level(grey + frame.green_per_u * u + frame.green_per_v * v) << 8 |
         level(grey + frame.blue_per_u * u) << 16;
}

// A row of blocks owns one frame. A thread owns four pixels that follow each other in the output,
// which make three whole words.
extern "C" __global__ void __launch_bounds__(THREADS) to_rgb(const YuvFrames batch) {
  const YuvFrame& frame = batch.frames[blockIdx.y];
  const unsigned first = (blockIdx.x * THREADS + threadIdx.x) * 4;
  if (first >= frame.pixels) return;
  const unsigned count = min(4u, frame.pixels - first);
  unsigned y = first / frame.width, x = first - y * frame.width, colours[4];
#pragma unroll
  for (unsigned i = 0; i < 4; ++i) {
    colours[i] = i < count ? colour_at(frame, x, y) : 0;
    if (++x == frame.width) x = 0, ++y;
  }
  unsigned char* out = (unsigned char*)frame.rgb + first * 3;
  if (count == 4) {
    unsigned* words = (unsigned*)out;
    words[0] = colours[0] | colours[1] << 24;
    words[1] = colours[1] >> 8 | colours[2] << 16;
    words[2] = colours[2] >> 16 | colours[3] << 8;
    return;
  }
#pragma unroll
  for (unsigned byte = 0; byte < 9; ++byte)
    if (byte < 3 * count) out[byte] = colours[byte / 3] >> byte % 3 * 8;
}
