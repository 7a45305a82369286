// A block's matrix product: from global memory, through a pipeline in shared memory, to registers.
#include "block.cuh"
#include "ptx.cuh"

// Copies slices of the depth to shared memory. A thread keeps to one chunk of the slice, in every
// SPAN-th row of the input and column of the weights, so most of its addresses differ by constants.
struct Loader {
  static constexpr int SPAN = THREADS / SLICE;
  static constexpr int ROW_PASSES = ceil_div(BLOCK_ROWS, SPAN);
  static constexpr int COLUMN_PASSES = ceil_div(BLOCK_COLUMNS, SPAN);
  const uint4 *input, *weights;
  int first_column;
  int ys[ROW_PASSES], xs[ROW_PASSES], corners[ROW_PASSES];  // where each row's window starts
  bool exists[ROW_PASSES];

  __device__ Loader(const uint4* input, const uint4* weights, const Rows& rows, int first_chunk)
      : input(input), weights(weights), first_column(8 * first_chunk) {
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; ++pass) {
      const Pixel pixel = rows[threadIdx.x / SLICE + pass * SPAN];
      ys[pass] = pixel.y * STRIDE_Y - PAD_TOP;
      xs[pass] = pixel.x * STRIDE_X - PAD_LEFT;
      corners[pass] = ((pixel.image * IN_HEIGHT + ys[pass]) * IN_WIDTH + xs[pass]) * IN_CHUNKS;
      exists[pass] = pixel.exists;
    }
  }

  // Starts one of `parts` even shares of a slice's copies.
  __device__ __forceinline__ void start(int slice, uint4* stage, int part, int parts) const {
    if (THREADS % SLICE != 0 && threadIdx.x >= SPAN * SLICE) return;
    start_input(slice, stage, part, parts);
    start_weights(slice, stage + BLOCK_ROWS * INPUT_PITCH, part, parts);
  }

  __device__ __forceinline__ void start_input(int slice, uint4* stage, int part, int parts) const {
    const unsigned row = threadIdx.x / SLICE, chunk = threadIdx.x % SLICE;
    const unsigned depth = slice * SLICE + chunk;
    const int tap = POINTWISE ? 0 : depth / IN_CHUNKS;
    const int dy = tap / KERNEL_WIDTH, dx = tap % KERNEL_WIDTH;
    const int offset = depth + dy * (IN_WIDTH - KERNEL_WIDTH) * IN_CHUNKS;
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; ++pass) {
      const int down = pass * SPAN;
      if (pass % parts != part || (down + SPAN > BLOCK_ROWS && row + down >= BLOCK_ROWS)) continue;
      const bool inside =
          POINTWISE || (unsigned(ys[pass] + dy) < IN_HEIGHT && unsigned(xs[pass] + dx) < IN_WIDTH);
      const bool valid = exists[pass] && inside && (DEPTH % SLICE == 0 || depth < DEPTH);
      const int in_swizzle = SWIZZLED ? down % 8 : 0;
      uint4* target =
          stage + input_slot(row + in_swizzle, chunk) + (down - in_swizzle) * INPUT_PITCH;
      copy_async<!POINTWISE>(target, input + (corners[pass] + offset), valid);
    }
  }

  __device__ __forceinline__ void start_weights(int slice, uint4* stage, int part,
                                                int parts) const {
    const int chunk = threadIdx.x / SPAN, column = threadIdx.x % SPAN,
              depth = slice * SLICE + chunk;
    const uint4* source = weights + (depth * 8 * CHUNKS + first_column + column);
    uint4* target = stage + (chunk * BLOCK_COLUMNS + column);
#pragma unroll
    for (int pass = 0; pass < COLUMN_PASSES; ++pass) {
      const int across = pass * SPAN;
      if ((ROW_PASSES + pass) % parts != part) continue;
      if (across + SPAN > BLOCK_COLUMNS && column + across >= BLOCK_COLUMNS) continue;
      const bool valid =
          (DEPTH % SLICE == 0 || depth < DEPTH) &&
          (CHUNKS % BLOCK_CHUNKS == 0 || first_column + column + across < 8 * CHUNKS);
      copy_async<false>(target + across, source + across, valid);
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
      const int existing = CHUNKS % BLOCK_CHUNKS ? min(chunk, CHUNKS - 1) : chunk;
      const float2 bias = biases[4 * existing + lane % 4];
#pragma unroll
      for (int m = 0; m < WARP_ROWS / 16; ++m) {
        values[m][n][0] = values[m][n][2] = bias.x;
        values[m][n][1] = values[m][n][3] = bias.y;
      }
    }
  }

  // Adds the products of two chunks of a stage's depth.
  __device__ __forceinline__ void add(const uint4* stage, int depth) {
    const uint4* weights = stage + (BLOCK_ROWS * INPUT_PITCH + lane / 8 % 2 * BLOCK_COLUMNS +
                                    8 * warp_chunk + lane % 8);
    // Weights come two chunks of columns at a time; an odd last one is loaded twice.
    unsigned b[ceil_div(WARP_CHUNKS, 2)][4];
#pragma unroll
    for (int n = 0; n < WARP_CHUNKS; n += 2) {
      const bool paired = n + 1 < WARP_CHUNKS;
      load_matrices(b[n / 2], weights + (paired ? lane / 16 * 8 : 0),
                    depth * BLOCK_COLUMNS + 8 * n);
    }
    const uint4* inputs = stage + input_slot(warp_row + lane % 16, depth + lane / 16);
#pragma unroll
    for (int m = 0; m < WARP_ROWS / 16; ++m) {
      unsigned a[4];
      load_matrices(a, inputs, 16 * m * INPUT_PITCH);
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; ++n) {
        multiply_add(values[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  __device__ void activate_into(uint4* results) const {
    __half2* pairs =
        reinterpret_cast<__half2*>(results + (warp_row + lane / 4) * RESULT_PITCH + warp_chunk) +
        lane % 4;
#pragma unroll
    for (int row = 0; row < WARP_ROWS; row += 8) {
#pragma unroll
      for (int n = 0; n < WARP_CHUNKS; ++n) {
        const float* pair = values[row / 16][n] + row / 8 % 2 * 2;
        pairs[4 * (row * RESULT_PITCH + n)] =
            LOW == 0 ? clamp_pair(round_relu(pair[0], pair[1]), -HALF_MAX, HIGH)
                     : clamp_pair(__floats2half2_rn(pair[0], pair[1]), LOW, HIGH);
      }
    }
  }
};

// Multiplies one slice. With REFILL, it also starts the copies of a later one, a few after each
// product, so that the tensor cores have work meanwhile.
template <bool REFILL>
__device__ __forceinline__ void multiply_slice(unsigned slice, const Loader& loader, uint4* stages,
                                               Sums& sums) {
  await_copies<STAGES - 2>();
  __syncthreads();  // this slice has landed, and every warp has left the one before
  const unsigned ahead = slice + STAGES - 1;
  constexpr int PARTS = STAGES == 2 ? 1 : SLICE / 2;
#pragma unroll
  for (int part = 0; part < SLICE / 2; ++part) {
    sums.add(stages + slice % STAGES * STAGE_SIZE, 2 * part);
    if (REFILL) loader.start(ahead, stages + ahead % STAGES * STAGE_SIZE, part, PARTS);
  }
  commit_copies();
}
