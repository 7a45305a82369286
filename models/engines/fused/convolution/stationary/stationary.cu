// A convolution whose weights stay in shared memory while the pixels stream past. It adds the same
// products in the same order as conv.cu, so it gives the same bits.
#include "results.cuh"

constexpr int THREADS = 128 * TEAMS;
constexpr int COLUMN_BLOCKS = ceil_div(CHUNKS, WARP_CHUNKS);

// Shared memory holds each team's stages, the weights, the depthwise filters, and the scalings.
constexpr int WEIGHTS_START = TEAMS * STAGES * STAGE_SIZE;
constexpr int WEIGHTS_SIZE = SLICES * STAGE_DEPTH * COLUMNS;
constexpr int SCALINGS_START = WEIGHTS_START + WEIGHTS_SIZE + FILTER_CHUNKS * WARP_CHUNKS;
static_assert(16 * SCALINGS_START + COLUMNS / 2 * sizeof(Scaling) <= SHARED_BYTES,
              "the launcher gives too little shared memory");

__device__ __forceinline__ void start_weights(const uint4* weights, int first_chunk, uint4* copy) {
#pragma unroll 2
  for (unsigned index = threadIdx.x; index < WEIGHTS_SIZE; index += THREADS) {
    const unsigned channel = 8 * first_chunk + channel_of(index % COLUMNS);
    unsigned depth = index / COLUMNS;
    if (SLICE % 2 && depth_slot(depth & ~1) > depth_slot(depth | 1)) depth ^= 1;
    copy_async<false>(copy + index, weights + (depth * 8 * CHUNKS + channel),
                      depth < DEPTH && channel < 8 * CHUNKS);
  }
}

// A block keeps to WARP_CHUNKS chunks of channels. Its TEAMS warpgroups share only the weights:
// each takes tiles of its own through a pipeline of its own, so that one can multiply while
// another stores.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    stationary(const Inputs inputs, uint4* __restrict__ output, int images,
               const uint4* __restrict__ all_weights, const Scaling* __restrict__ all_scalings,
               const uint4* __restrict__ all_filters, uint4*) {
  extern __shared__ __align__(1024) uint4 shared[];
  const int team = TEAMS == 1 ? 0 : __shfl_sync(~0u, threadIdx.x / 128, 0);
  uint4* const stages = shared + team * STAGES * STAGE_SIZE;
  uint4* const weights = shared + WEIGHTS_START;
  uint4* const filters = weights + WEIGHTS_SIZE;
  Scaling* const scalings = reinterpret_cast<Scaling*>(shared + SCALINGS_START);
  const int first_chunk = blockIdx.x % COLUMN_BLOCKS * WARP_CHUNKS;
  const unsigned blocks = gridDim.x / COLUMN_BLOCKS, tiles = Tile::tiles(images);
  unsigned tile = team * blocks + blockIdx.x / COLUMN_BLOCKS;

  // The copies run STAGES - 1 slices ahead of the products, on into the next tiles.
  unsigned next_tile = tile, next_slice = 0, free_stage = 0;
  const auto start_next = [&] {
    if (next_tile < tiles)
      Tile(next_tile, images).start_copies(inputs, next_slice, stages + free_stage * STAGE_SIZE);
    commit_copies();
    if (SLICES == 1 || ++next_slice == SLICES) next_slice = 0, next_tile += TEAMS * blocks;
    if (++free_stage == STAGES) free_stage = 0;
  };

  admit_next_kernel();
  start_weights(all_weights, first_chunk, weights);
#if DEPTHWISE
  start_filters<THREADS, WARP_CHUNKS>(all_filters, first_chunk, filters);
#endif
  commit_copies();
  const unsigned own_pair = (8 * first_chunk + channel_of(2 * threadIdx.x)) / 2;
  const Scaling own_scaling = all_scalings[min(own_pair, unsigned(4 * CHUNKS - 1))];
  await_earlier_kernels();
#pragma unroll 1
  for (int stage = 1; stage < STAGES; ++stage) start_next();
  if (threadIdx.x < COLUMNS / 2) scalings[threadIdx.x] = own_scaling;
  await_copies<STAGES - 1>();
  show_copies_to_products();
  __syncthreads();

  for (; tile < tiles; tile += TEAMS * blocks) {
    Sums sums;
    sums.reset(scalings);
#pragma unroll 1
    for (int slice = 0; slice < SLICES; ++slice) {
      await_copies<STAGES - 2>();
      show_copies_to_products();
      if (SLICES > 1) await_products<0>();
      sync_warpgroup(team);  // this slice has landed, and all have left the free stage
      const unsigned stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
      sums.start(stages + stage * STAGE_SIZE, weights + slice * STAGE_DEPTH * COLUMNS);
      start_next();
    }
    sums.settle();
#if DEPTHWISE
    uint4* const results = stages + free_stage * STAGE_SIZE;
    sync_warpgroup(team);
    sums.activate_into(results, scalings, first_chunk, inputs);
    sync_warpgroup(team);
    filter_results<128, WARP_CHUNKS, Sums::RESULT_PITCH>(results, Patch(tile, images), first_chunk,
                                                         filters, inputs, output);
#else
    sums.finish(Tile(tile, images), scalings, first_chunk, inputs, output);
#endif
  }
}
