#include "../kernel/output.cuh"

// A thread owns a chunk; a row of blocks, an image. An index out of range gets the nearest row.
extern "C" __global__ void __launch_bounds__(THREADS)
    gather(const Inputs inputs, uint4* __restrict__ output, int images) {
  const unsigned index = blockIdx.x * THREADS + threadIdx.x, pixel = index / CHUNKS;
  admit_next_kernel();
  await_earlier_kernels();
  if (pixel >= OUT_HEIGHT * OUT_WIDTH) return;
  const Position own{int(blockIdx.y), int(pixel / OUT_WIDTH), int(pixel % OUT_WIDTH),
                     int(index % CHUNKS)};
  const float picked = INDEX_OF(own.image, own.y, own.x)(0).lanes[0];
  const int row = fminf(fmaxf(picked, 0), TABLE_ROWS - 1);
  finish(ROW_OF(own.image, row, 0)(own.chunk), own, inputs, output);
}
