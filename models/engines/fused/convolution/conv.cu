// A convolution as a matrix product: rows are output pixels, columns are output channels, and the
// depth runs over taps and input channels. Every shape is a constant, given by conv.py.
#include "product.cuh"

#if FLOAT_RESULTS
using Result = Lanes;
#else
using Result = Chunk;
#endif

// With a depthwise layer to follow, `output` is a plain tensor and the formula is that layer's.
// Rows go in batches, so that the loads of a formula's terms need not wait for stores.
__device__ __forceinline__ void store_results(const uint4* results, const Rows& rows,
                                              int first_chunk, const Inputs& inputs,
                                              uint4* output) {
  constexpr int ROWS_A_PASS = THREADS / BLOCK_CHUNKS, PASSES = ceil_div(BLOCK_ROWS, ROWS_A_PASS);
  constexpr int BATCH = PASSES < STORE_BATCH ? PASSES : STORE_BATCH;
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (threadIdx.x >= ROWS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
#pragma unroll(BATCH == 1 ? 4 : 1)
  for (int first = threadIdx.x / BLOCK_CHUNKS; first < BLOCK_ROWS; first += BATCH * ROWS_A_PASS) {
#if DEPTHWISE
    const Pixel at = rows[first];
    if (!at.exists) continue;
    store_halves(reinterpret_cast<UNFILTERED_TYPE*>(output),
                 ((at.image * HEIGHT + at.y) * WIDTH + at.x) * UNFILTERED_PITCH + chunk,
                 results[first * RESULT_PITCH + own]);
#else
    Result values[BATCH];
    int slots[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int row = STORE_BATCH == 1 ? first : rows.nearest(first + i * ROWS_A_PASS);
      const Pixel pixel = rows[row];
      const Position at{pixel.image, pixel.y, pixel.x, chunk};
      const Result& result = reinterpret_cast<const Result*>(results + row * RESULT_PITCH)[own];
      values[i] = with_formula(result, at, inputs);
      slots[i] = pixel.exists && row == first + i * ROWS_A_PASS ? output_slot(at) : -1;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (slots[i] >= 0) store(values[i], slots[i], output);
#endif
  }
}

// A chunk's 8 scales and 8 biases take four copies.
__device__ __forceinline__ void start_scales(const uint4* scales, int first_chunk, uint4* copy) {
#pragma unroll 1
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
         const uint4* __restrict__ weights, const Scaling* __restrict__ biases,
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
  start_filters<THREADS, BLOCK_CHUNKS>(filters, first_chunk, shared);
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
    sums.activate_into(results, reinterpret_cast<const Scaling*>(scales), first_chunk, inputs);
    __syncthreads();

#if DEPTHWISE
    if (STORE_BOTH) store_results(results, rows, first_chunk, inputs, unfiltered);
    filter_results<THREADS, BLOCK_CHUNKS, RESULT_PITCH>(results, rows, first_chunk, shared, inputs,
                                                        output);
#else
    store_results(results, rows, first_chunk, inputs, output);
#endif
    if (!more) return;
    sums.reset(biases, first_chunk);
  }
}
