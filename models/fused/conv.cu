// A convolution as a matrix product: rows are output pixels, columns are output channels, and the
// depth runs over taps and input channels. Every shape is a constant, given by launchers.py.
#include "chunk.cuh"
#include "ptx.cuh"
#if DEPTHWISE
#include "depthwise.cuh"
#endif

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr int BLOCK_ROWS = WARPS_DOWN * WARP_ROWS;
constexpr int BLOCK_CHUNKS = WARPS_ACROSS * WARP_CHUNKS;
constexpr int BLOCK_COLUMNS = 8 * BLOCK_CHUNKS;
constexpr int COLUMN_BLOCKS = ceil_div(CHUNKS, BLOCK_CHUNKS);
constexpr int DEPTH = KERNEL_HEIGHT * KERNEL_WIDTH * IN_CHUNKS;
constexpr int SLICES = ceil_div(DEPTH, SLICE);
constexpr bool POINTWISE = DEPTH == IN_CHUNKS && PAD_TOP == 0 && PAD_LEFT == 0 &&
                           (HEIGHT - 1) * STRIDE_Y < IN_HEIGHT && (WIDTH - 1) * STRIDE_X < IN_WIDTH;

// Shared memory holds the depthwise filters, then the stages of the pipeline, which the block's
// results later replace. Eight consecutive rows lie in different banks: by a swizzle where a row is
// a power of two, and otherwise by an odd pitch.
constexpr bool SWIZZLED = (SLICE & (SLICE - 1)) == 0;
constexpr int INPUT_PITCH = SWIZZLED ? SLICE : SLICE | 1;
constexpr int RESULT_PITCH = BLOCK_CHUNKS | 1;
constexpr int STAGE_SIZE = BLOCK_ROWS * INPUT_PITCH + SLICE * BLOCK_COLUMNS;
constexpr int FILTERS_SIZE = DEPTHWISE ? ceil_div(10 * BLOCK_CHUNKS, 8) * 8 : 0;
static_assert(16 * (FILTERS_SIZE + (SLICES < STAGES ? SLICES : STAGES) * STAGE_SIZE) <= SHARED_BYTES &&
                  16 * (FILTERS_SIZE + BLOCK_ROWS * RESULT_PITCH) <= SHARED_BYTES,
              "the launcher gives too little shared memory");

__device__ __forceinline__ int input_slot(int row, int chunk) {
  if (SWIZZLED) chunk ^= SLICE >= 8 ? row & 7 : (row * SLICE >> 3) & (SLICE - 1);
  return row * INPUT_PITCH + chunk;
}

struct Pixel {
  int image, y, x;
  bool exists;
};

#if DEPTHWISE
// A block's rows are the patch of one image that a tile of the depthwise output needs. The patch is
// moved to lie inside the image, so no row is spent on padding.
struct Rows {
  int image, tile_top, tile_left, top, left;

  __device__ Rows(unsigned block, int) {
    constexpr int DOWN = ceil_div(DW_HEIGHT, TILE_HEIGHT), ACROSS = ceil_div(DW_WIDTH, TILE_WIDTH);
    image = block / (DOWN * ACROSS);
    tile_top = block / ACROSS % DOWN * TILE_HEIGHT;
    tile_left = block % ACROSS * TILE_WIDTH;
    top = min(max(tile_top * DW_STRIDE - DW_PAD_TOP, 0), HEIGHT - PATCH_HEIGHT);
    left = min(max(tile_left * DW_STRIDE - DW_PAD_LEFT, 0), WIDTH - PATCH_WIDTH);
  }
  __device__ Pixel operator[](unsigned row) const {
    return {image, top + int(row / PATCH_WIDTH), left + int(row % PATCH_WIDTH),
            row < PATCH_HEIGHT * PATCH_WIDTH};
  }
};
#else
// A block's rows are consecutive pixels of the batch.
struct Rows {
  unsigned first, end;

  __device__ Rows(unsigned block, int images)
      : first(block * BLOCK_ROWS), end(images * (HEIGHT * WIDTH)) {}
  __device__ Pixel operator[](unsigned row) const {
    const unsigned index = first + row, within = index % (HEIGHT * WIDTH);
    return {int(index / (HEIGHT * WIDTH)), int(within / WIDTH), int(within % WIDTH), index < end};
  }
};
#endif

// Copies slices of the depth to shared memory. A thread keeps to one chunk of the slice, in every
// ROWS_A_PASS-th row.
struct Loader {
  static constexpr int ROWS_A_PASS = THREADS / SLICE;
  static constexpr int PASSES = ceil_div(BLOCK_ROWS, ROWS_A_PASS);
  const uint4 *input, *weights;
  int first_column;
  int ys[PASSES], xs[PASSES], corners[PASSES];  // where each row's window starts in the input
  bool exists[PASSES];

  __device__ Loader(const uint4* input, const uint4* weights, const Rows& rows, int first_chunk)
      : input(input), weights(weights), first_column(8 * first_chunk) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Pixel pixel = rows[threadIdx.x / SLICE + pass * ROWS_A_PASS];
      ys[pass] = pixel.y * STRIDE_Y - PAD_TOP;
      xs[pass] = pixel.x * STRIDE_X - PAD_LEFT;
      corners[pass] = ((pixel.image * IN_HEIGHT + ys[pass]) * IN_WIDTH + xs[pass]) * IN_CHUNKS;
      exists[pass] = pixel.exists;
    }
  }

  __device__ void start(int slice, uint4* stage) const {
    const unsigned chunk = threadIdx.x % SLICE, depth = slice * SLICE + chunk;
    const int tap = POINTWISE ? 0 : depth / IN_CHUNKS;
    const int dy = tap / KERNEL_WIDTH, dx = tap % KERNEL_WIDTH;
    const int offset = depth + dy * (IN_WIDTH - KERNEL_WIDTH) * IN_CHUNKS;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = threadIdx.x / SLICE + pass * ROWS_A_PASS;
      if (THREADS % SLICE != 0 && threadIdx.x >= ROWS_A_PASS * SLICE) break;
      if ((pass + 1) * ROWS_A_PASS > BLOCK_ROWS && row >= BLOCK_ROWS) break;
      const bool inside = POINTWISE || (unsigned(ys[pass] + dy) < IN_HEIGHT &&
                                        unsigned(xs[pass] + dx) < IN_WIDTH);
      const bool valid = exists[pass] && inside && (DEPTH % SLICE == 0 || depth < DEPTH);
      copy_async<!POINTWISE>(stage + input_slot(row, chunk), input + (corners[pass] + offset), valid);
    }
#pragma unroll
    for (int first = 0; first < SLICE * BLOCK_COLUMNS; first += THREADS) {
      const unsigned index = first + threadIdx.x;
      if (first + THREADS > SLICE * BLOCK_COLUMNS && index >= SLICE * BLOCK_COLUMNS) break;
      const int row = slice * SLICE + index / BLOCK_COLUMNS;
      const int column = first_column + index % BLOCK_COLUMNS;
      const bool valid = (DEPTH % SLICE == 0 || row < DEPTH) &&
                         (CHUNKS % BLOCK_CHUNKS == 0 || column < 8 * CHUNKS);
      copy_async<false>(stage + BLOCK_ROWS * INPUT_PITCH + index,
                        weights + (row * (8 * CHUNKS) + column), valid);
    }
  }
};

// One warp's WARP_ROWS × WARP_CHUNKS share of the block's results, as tensor-core fragments.
struct Sums {
  float values[WARP_ROWS / 16][WARP_CHUNKS][4];
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS;
  const int warp_chunk = threadIdx.x / 32 % WARPS_ACROSS * WARP_CHUNKS;

  __device__ Sums(const float2* biases, int first_chunk) {
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; ++n) {
      const int chunk = first_chunk + warp_chunk + n;
      const float2 bias = biases[(CHUNKS % BLOCK_CHUNKS ? min(chunk, CHUNKS - 1) : chunk) * 4 + lane % 4];
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        values[m][n][0] = values[m][n][2] = bias.x;
        values[m][n][1] = values[m][n][3] = bias.y;
      }
    }
  }

  __device__ void add(const uint4* stage) {
    const uint4* weights = stage + BLOCK_ROWS * INPUT_PITCH + 8 * warp_chunk + lane % 8;
#pragma unroll
    for (int depth = 0; depth < SLICE; depth += 2) {
      // Weights come two chunks of columns at a time; an odd last one is loaded twice.
      unsigned b[ceil_div(WARP_CHUNKS, 2)][4];
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; n += 2) {
        const int chunk = n + 1 < WARP_CHUNKS ? n + lane / 16 : n;
        load_matrices(b[n / 2], weights + (depth + lane / 8 % 2) * BLOCK_COLUMNS + 8 * chunk);
      }
      const uint4* inputs = stage + input_slot(warp_row + lane % 16, depth + lane / 16);
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        unsigned a[4];
        load_matrices(a, inputs + 16 * m * INPUT_PITCH);
#pragma unroll
        for (int n = 0; n < WARP_CHUNKS; ++n) {
          multiply_add(values[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
        }
      }
    }
  }

  __device__ void activate_into(uint4* results) const {
    __half2* pairs =
        reinterpret_cast<__half2*>(results + (warp_row + lane / 4) * RESULT_PITCH + warp_chunk) + lane % 4;
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row += 8) {
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; ++n) {
        const float* pair = values[row / 16][n] + row / 8 % 2 * 2;
        pairs[4 * (row * RESULT_PITCH + n)] = clamp_pair(__floats2half2_rn(pair[0], pair[1]), LOW, HIGH);
      }
    }
  }
};

// A pixel's chunks go out in runs of RUN, RUN_PITCH apart: for a head, one run an anchor.
__device__ __forceinline__ void store_results(const uint4* results, const Rows& rows, int first_chunk,
                                              const uint4* residual, uint4* output) {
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
    copy_async<false>(copy + index, filters + index / BLOCK_CHUNKS * CHUNKS + chunk, chunk < CHUNKS);
  }
}

// A thread keeps to one chunk, so that its filter stays in registers from strip to strip.
__device__ __forceinline__ void filter_results(const uint4* results, const Rows& rows, int first_chunk,
                                               const uint4* filters, uint4* output) {
  constexpr int STRIPS_A_PASS = THREADS / BLOCK_CHUNKS;
  const int own = threadIdx.x % BLOCK_CHUNKS, chunk = first_chunk + own;
  if (threadIdx.x >= STRIPS_A_PASS * BLOCK_CHUNKS || chunk >= CHUNKS) return;
  Chunk filter[FILTER_CHUNKS];
#pragma unroll
  for (int tap = 0; tap < FILTER_CHUNKS; ++tap) filter[tap].bits = filters[tap * BLOCK_CHUNKS + own];
  const int origin = own - (rows.top * PATCH_WIDTH + rows.left) * RESULT_PITCH;
  output += rows.image * (DW_HEIGHT * DW_WIDTH * CHUNKS) + chunk;
#pragma unroll 1
  for (unsigned strip = threadIdx.x / BLOCK_CHUNKS; strip < TILE_HEIGHT / STRIP * TILE_WIDTH;
       strip += STRIPS_A_PASS) {
    const int top = rows.tile_top + strip / TILE_WIDTH * STRIP, x = rows.tile_left + strip % TILE_WIDTH;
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
    if (slice < SLICES) loader.start(slice, stages + slice * STAGE_SIZE);
    commit_copies();
  }
  Sums sums(biases, first_chunk);
#pragma unroll 1
  for (unsigned slice = 0; slice < SLICES; ++slice) {
    await_copies<STAGES - 2>();
    __syncthreads();  // this slice has landed, and every warp has left the one before
    const unsigned ahead = slice + STAGES - 1;
    if (ahead < SLICES) loader.start(ahead, stages + ahead % STAGES * STAGE_SIZE);
    commit_copies();
    sums.add(stages + slice % STAGES * STAGE_SIZE);
  }
  __syncthreads();
  sums.activate_into(stages);
  __syncthreads();

  if (STORE) store_results(stages, rows, first_chunk, residual, output);
#if DEPTHWISE
  filter_results(stages, rows, first_chunk, shared, filtered);
#endif
}
