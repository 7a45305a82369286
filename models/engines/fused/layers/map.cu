#include "../kernel/output.cuh"

// A formula that no other layer could take in. A thread owns a chunk; a row of blocks, an image.
extern "C" __global__ void __launch_bounds__(THREADS)
    map(const Inputs inputs, uint4* __restrict__ output, int images) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, pixel = index / CHUNKS;
  admit_next_kernel();
  await_earlier_kernels();
  if (pixel >= OUT_HEIGHT * OUT_WIDTH) return;
  const Position at{int(blockIdx.y), int(pixel / OUT_WIDTH), int(pixel % OUT_WIDTH),
                    int(index % CHUNKS)};
  finish(make_uint4(0, 0, 0, 0), at, inputs, output);
}
