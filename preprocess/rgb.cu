#include "picture.cuh"

// A row of blocks owns one picture and strides over it. A thread takes four pixels in raster
// order at a time, which are three whole words; the target has room to round up to that.
extern "C" __global__ void __launch_bounds__(THREADS)
    write_rgb(const Picture* __restrict__ sources, const Picture* __restrict__ targets) {
  const Picture source = sources[blockIdx.y];
  unsigned* words = (unsigned*)targets[blockIdx.y].plane[0];
  const unsigned quads = ((unsigned)source.width * source.height + 3) / 4;
  for (unsigned quad = blockIdx.x * THREADS + threadIdx.x; quad < quads;
       quad += gridDim.x * THREADS) {
    int y = 4 * quad / source.width, x = 4 * quad % source.width;
    unsigned pixels[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uchar3 pixel = pixel_at(source, x, y);
      pixels[i] = pixel.x | pixel.y << 8 | pixel.z << 16;
      if (++x == source.width) {
        x = 0;
        y = min(y + 1, source.height - 1);
      }
    }
    unsigned* out = words + 3ull * quad;
    out[0] = pixels[0] | pixels[1] << 24;
    out[1] = pixels[1] >> 8 | pixels[2] << 16;
    out[2] = pixels[2] >> 16 | pixels[3] << 8;
  }
}
