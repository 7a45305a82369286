// Turns a decoded YUV frame into dense, upright RGB. Chroma is repeated, not interpolated, as in
// FFmpeg's conversion on the CPU. Of a 16-bit sample only the top byte is read.

__device__ __forceinline__ unsigned level(float value) {
  return (unsigned)(fminf(fmaxf(value, 0.0f), 255.0f) + 0.5f);
}

// Red in the lowest byte.
__device__ __forceinline__ unsigned colour_at(const unsigned char* luma, const unsigned char* us,
                                              const unsigned char* vs, const Conversion& job,
                                              int upright_x, int upright_y) {
  const int x = job.stored_x[0] + job.stored_x[1] * upright_x + job.stored_x[2] * upright_y;
  const int y = job.stored_y[0] + job.stored_y[1] * upright_x + job.stored_y[2] * upright_y;
  const int top = job.sample_bytes - 1;
  const int at = (y >> job.chroma_shift[1]) * job.chroma_pitch +
                 (x >> job.chroma_shift[0]) * job.chroma_bytes + top;
  const float grey =
      (__ldg(luma + (y * job.luma_pitch + x * job.sample_bytes + top)) - job.black) * job.luma_gain;
  const float u = __ldg(us + at) - 128.0f, v = __ldg(vs + at) - 128.0f;
  return level(grey + job.red_per_v * v) |
         level(grey + job.green_per_u * u + job.green_per_v * v) << 8 |
         level(grey + job.blue_per_u * u) << 16;
}

// A thread owns four pixels that follow each other in the output, which make three whole words.
extern "C" __global__ void __launch_bounds__(THREADS)
    to_rgb(const unsigned char* luma, const unsigned char* us, const unsigned char* vs,
           unsigned char* rgb, const Conversion job) {
  const unsigned first = (blockIdx.x * THREADS + threadIdx.x) * 4;
  if (first >= job.pixels) return;
  const unsigned count = min(4u, job.pixels - first);
  unsigned y = first / job.width, x = first - y * job.width, colours[4];
#pragma unroll
  for (unsigned i = 0; i < 4; ++i) {
    colours[i] = i < count ? colour_at(luma, us, vs, job, x, y) : 0;
    if (++x == job.width) x = 0, ++y;
  }
  unsigned char* out = rgb + first * 3;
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
