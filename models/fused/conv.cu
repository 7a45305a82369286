// A convolution as a matrix product: rows are output pixels, columns are output channels, and the
// depth runs over taps and input channels. Every shape is a constant, given by launchers.py.
#include "product.cuh"
#if DEPTHWISE
#include "depthwise.cuh"
#endif

// A pixel's chunks go out in runs of RUN, RUN_PITCH apart: for a head, one run an anchor.
__device__ __forceinline__ void store_results(const uint4* results, const Rows& rows,
                                              int first_chunk, const uint4* residual,
                                              uint4* output) {
  constexpr int ROWS_A_PASS = THREADS / BLOCK_CHUNKS;
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (threadIdx.x >= ROWS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
  const int within_pixel = chunk / RUN * RUN_PITCH + chunk % RUN;
#pragma unroll 4
  for (int row = threadIdx.x / BLOCK_CHUNKS; row < BLOCK_ROWS; row += ROWS_A_PASS) {
    const Pixel pixel = rows[row];
    if (!pixel.exists) continue;
    const int index = pixel.image * IMAGE_PITCH +
                      (pixel.y * WIDTH + pixel.x) * (CHUNKS / RUN * RUN_PITCH) + within_pixel;
    Chunk value(results[row * RESULT_PITCH + own]);
    if (RESIDUAL) {
      const Chunk other(residual[index]);
#pragma unroll
      for (int p = 0; p < 4; ++p) value.pairs[p] = __hadd2(value.pairs[p], other.pairs[p]);
    }
    output[index] = value.bits;
  }
}

#if DEPTHWISE
__device__ __forceinline__ void start_filters(const uint4* filters, int first_chunk, uint4* copy) {
  for (int index = threadIdx.x; index < FILTER_CHUNKS * BLOCK_CHUNKS; index += THREADS) {
    const int chunk = first_chunk + index % BLOCK_CHUNKS;
    copy_async<false>(copy + index, filters + index / BLOCK_CHUNKS * CHUNKS + chunk,
                      chunk < CHUNKS);
  }
}

// A thread keeps to one chunk, so that its filter stays in registers from strip to strip.
__device__ __forceinline__ void filter_results(const uint4* results, const Rows& rows,
                                               int first_chunk, const uint4* filters,
                                               uint4* output) {
  constexpr int STRIPS_A_PASS = THREADS / BLOCK_CHUNKS;
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (threadIdx.x >= STRIPS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
  Chunk filter[FILTER_CHUNKS];
#pragma unroll
  for (int tap = 0; tap < FILTER_CHUNKS; ++tap)
    filter[tap].bits = filters[tap * BLOCK_CHUNKS + own];
  const int origin = own - (rows.top * PATCH_WIDTH + rows.left) * RESULT_PITCH;
  output += rows.image * (DW_HEIGHT * DW_WIDTH * CHUNKS) + chunk;
#pragma unroll 1
  for (unsigned strip = threadIdx.x / BLOCK_CHUNKS; strip < TILE_HEIGHT / STRIP * TILE_WIDTH;
       strip += STRIPS_A_PASS) {
    const int top = rows.tile_top + strip / TILE_WIDTH * STRIP,
              x = rows.tile_left + strip % TILE_WIDTH;
    if (top >= DW_HEIGHT || x >= DW_WIDTH) continue;
    filter_strip<PATCH_WIDTH * RESULT_PITCH, RESULT_PITCH>(results, origin, filter, top, x, output);
  }
}
#endif

// Convolution, bias, clamp and residual, and the depthwise layer that follows, which reads the
// results from shared memory. A block owns BLOCK_ROWS pixels × BLOCK_CHUNKS chunks of channels, and
// a warp a rectangle of those. Blocks of the same pixels are neighbours, so they share them in L2.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv(const uint4* __restrict__ input, const uint4* __restrict__ weights,
         const float2* __restrict__ biases, const uint4* __restrict__ residual,
         uint4* __restrict__ output, const uint4* __restrict__ filters,
         uint4* __restrict__ filtered, int images) {
  extern __shared__ uint4 shared[];
  uint4* const stages = shared + FILTERS_SIZE;
  const int first_chunk = blockIdx.x % COLUMN_BLOCKS * BLOCK_CHUNKS;
  const Rows rows(blockIdx.x / COLUMN_BLOCKS, images);
  const Loader loader(input, weights, rows, first_chunk);

#if DEPTHWISE
  start_filters(filters, first_chunk, shared);
#endif
#pragma unroll
  for (int slice = 0; slice < STAGES - 1; ++slice) {
    if (slice < SLICES) loader.start(slice, stages + slice * STAGE_SIZE, 0, 1);
    commit_copies();
  }
  Sums sums(biases, first_chunk);
  constexpr int REFILLS = SLICES < STAGES ? 0 : SLICES - (STAGES - 1);
  constexpr int UNROLL = WARP_ROWS <= 64 ? 32 : 1;  // taller warps have no registers to spare
#pragma unroll UNROLL
  for (int slice = 0; slice < REFILLS; ++slice) multiply_slice<true>(slice, loader, stages, sums);
#pragma unroll UNROLL
  for (int slice = REFILLS; slice < SLICES; ++slice)
    multiply_slice<false>(slice, loader, stages, sums);
  __syncthreads();
  sums.activate_into(stages);
  __syncthreads();

  if (STORE) store_results(stages, rows, first_chunk, residual, output);
#if DEPTHWISE
  filter_results(stages, rows, first_chunk, shared, filtered);
#endif
}
