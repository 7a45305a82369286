#include "../kernel/output.cuh"

// A thread owns a chunk of one row of one product; a row of blocks, an image.
extern "C" __global__ void __launch_bounds__(THREADS)
    matmul(const Inputs inputs, uint4* __restrict__ output, int images) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, pixel = index / CHUNKS;
  admit_next_kernel();
  await_earlier_kernels();
  if (pixel >= OUT_HEIGHT * OUT_WIDTH) return;
  const Position own{int(blockIdx.y), int(pixel / OUT_WIDTH), int(pixel % OUT_WIDTH),
                     int(index % CHUNKS)};
  const auto left_of = LEFT_OF(own.image, own.y, own.x);
  Lanes sums{};
  for (int first = 0; first < DEPTH; first += 8) {
    const Lanes left = left_of(first / 8);
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      if (first + step >= DEPTH) break;
      const Lanes right = RIGHT_OF(own.image, own.y, first + step)(own.chunk);
#pragma unroll
      for (int lane = 0; lane < 8; ++lane)
        sums.lanes[lane] = fmaf(left.lanes[step], right.lanes[lane], sums.lanes[lane]);
    }
  }
  finish(sums, own, inputs, output);
}
