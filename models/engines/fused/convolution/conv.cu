// A convolution as a matrix product: rows are output pixels, columns are output channels, and the
// depth runs over taps and input channels. Every shape is a constant, given by conv.py.
#include "product.cuh"

// With a depthwise layer to follow, `output` is a plain tensor and the formula is that layer's.
__device__ __forceinline__ void store_results(const uint4* results, const Rows& rows,
                                              int first_chunk, const Inputs& inputs,
                                              uint4* output) {
  constexpr int ROWS_A_PASS = THREADS / BLOCK_CHUNKS;
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (threadIdx.x >= ROWS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
#pragma unroll 4
  for (int row = threadIdx.x / BLOCK_CHUNKS; row < BLOCK_ROWS; row += ROWS_A_PASS) {
    const Pixel pixel = rows[row];
    if (!pixel.exists) continue;
    const Position at{pixel.image, pixel.y, pixel.x, chunk};
#if DEPTHWISE
    store_halves(reinterpret_cast<UNFILTERED_TYPE*>(output),
                 ((at.image * HEIGHT + at.y) * WIDTH + at.x) * UNFILTERED_PITCH + chunk,
                 results[row * RESULT_PITCH + own]);
#elif FLOAT_RESULTS
    finish(reinterpret_cast<const Lanes*>(results + row * RESULT_PITCH)[own], at, inputs, output);
#else
    finish(Chunk(results[row * RESULT_PITCH + own]), at, inputs, output);
#endif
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
                                               const Inputs& inputs, uint4* output) {
  constexpr int STRIPS_A_PASS = THREADS / BLOCK_CHUNKS;
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (threadIdx.x >= STRIPS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
  const Filter<BLOCK_CHUNKS> filter(filters + own);
  const int origin = own - (rows.top * PATCH_WIDTH + rows.left) * RESULT_PITCH;
#pragma unroll 1
  for (unsigned strip = threadIdx.x / BLOCK_CHUNKS; strip < TILE_HEIGHT / STRIP * TILE_WIDTH;
       strip += STRIPS_A_PASS) {
    const Position at{rows.image, int(rows.tile_top + strip / TILE_WIDTH * STRIP),
                      int(rows.tile_left + strip % TILE_WIDTH), chunk};
    if (at.y >= OUT_HEIGHT || at.x >= OUT_WIDTH) continue;
    if (!filter.HELD) asm volatile("" ::: "memory");  // or the compiler holds them all, and spills
    filter_strip<PATCH_WIDTH * RESULT_PITCH, RESULT_PITCH>(reinterpret_cast<const __half*>(results),
                                                           origin, filter, at, inputs, output);
  }
}
#endif

// A chunk's 8 scales and 8 biases take four copies.
__device__ __forceinline__ void start_scales(const uint4* scales, int first_chunk, uint4* copy) {
  for (int index = threadIdx.x; index < SCALES_SIZE; index += THREADS)
    copy_async<false>(copy + index, scales + 4 * first_chunk + index,
                      first_chunk + index / 4 < CHUNKS);
}

// Starts the copies of a tile's first slices.
__device__ __forceinline__ void fill_pipeline(const Loader& loader, uint4* stages, bool weights) {
#pragma unroll
  for (int slice = 0; slice < AHEAD; ++slice) {
    Copies copies;
    if (slice < SLICES) loader.start_input(copies, slice, stages + slice * STAGE_SIZE);
    if (slice < SLICES && weights) loader.start_weights(copies, slice, stages + slice * STAGE_SIZE);
    copies.release();
    commit_copies();
  }
}

// Convolution, bias and formula, and the depthwise layer that follows, which reads the results
// from shared memory. A tile is BLOCK_ROWS pixels × BLOCK_CHUNKS chunks of channels, and a warp
// owns a share of it. Blocks of the same pixels are neighbours, so they share them in L2.
// A block owns one tile. If PERSISTENT, it owns many, and fetches the next while it ends each.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    conv(const Inputs inputs, uint4* __restrict__ output, int images,
         const uint4* __restrict__ weights, const float2* __restrict__ biases,
         const uint4* __restrict__ filters, uint4* __restrict__ unfiltered) {
  extern __shared__ __align__(1024) uint4 shared[];
  uint4* const scales = shared + SCALES_START;
  uint4* const stages = shared + STAGES_START;
  uint4* const results = shared + RESULTS_START;
  const int first_chunk = blockIdx.x % COLUMN_BLOCKS * BLOCK_CHUNKS;
  const auto loader_of = [&](unsigned tile) {
    return Loader(inputs, weights, Rows(tile, images), first_chunk);
  };
  unsigned tile = blockIdx.x / COLUMN_BLOCKS;

  // What does not depend on earlier kernels is fetched while they end.
  admit_next_kernel();
#if DEPTHWISE
  start_filters(filters, first_chunk, shared);
#endif
  if (INT8) start_scales(reinterpret_cast<const uint4*>(biases), first_chunk, scales);
#pragma unroll
  for (int slice = 0; slice < AHEAD && slice < SLICES; ++slice) {
    Copies copies;
    loader_of(tile).start_weights(copies, slice, stages + slice * STAGE_SIZE);
    copies.release();
  }
  Sums sums;
  sums.reset(biases, first_chunk);
  await_earlier_kernels();
  fill_pipeline(loader_of(tile), stages, false);

  for (;;) {
    const Rows rows(tile, images);
    multiply(loader_of(tile), stages, sums);
    __syncthreads();  // the stages are free, and so are the last tile's results
    tile += gridDim.x / COLUMN_BLOCKS;
    const bool more = PERSISTENT && tile < Rows::tiles(images);
    if (more) fill_pipeline(loader_of(tile), stages, SLICES > STAGES);
    sums.activate_into(results, reinterpret_cast<const float4*>(scales), first_chunk, inputs);
    __syncthreads();

#if DEPTHWISE
    if (STORE_BOTH) store_results(results, rows, first_chunk, inputs, unfiltered);
    filter_results(results, rows, first_chunk, shared, inputs, output);
#else
    store_results(results, rows, first_chunk, inputs, output);
#endif
    if (!more) return;
    sums.reset(biases, first_chunk);
  }
}
