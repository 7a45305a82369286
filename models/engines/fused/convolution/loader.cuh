// Copies slices of a convolution's depth from global to shared memory.
#include "block.cuh"

// A thread keeps to one chunk of the slice, in every SPAN-th row of the input and column of the
// weights, so most of its addresses differ by constants.
constexpr int SPAN = THREADS / SLICE;
constexpr int ROW_PASSES = ceil_div(BLOCK_ROWS, SPAN);
constexpr int COLUMN_PASSES = ceil_div(BLOCK_COLUMNS, SPAN);

// A thread's copies of one slice. What is not `valid` is filled with a word, which may be ZEROS.
#if ASYNC_COPIES
struct Copies {
  uint4* targets[ROW_PASSES];
  bool is_padding[ROW_PASSES] = {};
  unsigned word;

  template <bool REUSED, bool ZEROS>
  __device__ __forceinline__ void start(int pass, uint4* target, const uint4* source, bool valid,
                                        unsigned fill) {
    if (ZEROS) return copy_async<REUSED>(target, source, valid);
    copy_async_if<REUSED>(target, source, valid);
    targets[pass] = target, is_padding[pass] = !valid, word = fill;
  }
  // The stores come last, since a copy that follows a store must wait for it.
  __device__ __forceinline__ void release() {
    const uint4 fill = make_uint4(word, word, word, word);
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; ++pass)
      if (is_padding[pass]) *targets[pass] = fill;
  }
};
#else
// Without asynchronous copies, they wait in registers while the slice before is multiplied.
struct Copies {
  uint4 values[ROW_PASSES + COLUMN_PASSES];
  uint4* targets[ROW_PASSES + COLUMN_PASSES];
  bool started[ROW_PASSES + COLUMN_PASSES] = {};

  template <bool REUSED, bool ZEROS>
  __device__ __forceinline__ void start(int pass, uint4* target, const uint4* source, bool valid,
                                        unsigned fill) {
    values[pass] = make_uint4(fill, fill, fill, fill);
    if (valid) values[pass] = *source;
    targets[pass] = target, started[pass] = true;
  }
  __device__ __forceinline__ void release() {
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES + COLUMN_PASSES; ++pass)
      if (started[pass]) *targets[pass] = values[pass];
  }
};
#endif

struct Loader {
  const Inputs& inputs;
  const uint4* weights;
  int first_column;
  int ys[ROW_PASSES], xs[ROW_PASSES], corners[ROW_PASSES];  // where each row's window starts
  int images[ROW_PASSES];
  bool exists[ROW_PASSES];

  __device__ Loader(const Inputs& inputs, const uint4* weights, const Rows& rows, int first_chunk)
      : inputs(inputs), weights(weights), first_column(8 * first_chunk) {
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; ++pass) {
      const Pixel pixel = rows[threadIdx.x / SLICE + pass * SPAN];
      ys[pass] = pixel.y * STRIDE_Y - PAD_TOP;
      xs[pass] = pixel.x * STRIDE_X - PAD_LEFT;
      corners[pass] = (pixel.image * IN_HEIGHT + ys[pass]) * IN_WIDTH + xs[pass];
      images[pass] = rows.image_of(threadIdx.x / SLICE + pass * SPAN);
      exists[pass] = pixel.exists;
    }
  }

  // Where this thread's chunk of the input goes.
  static __device__ __forceinline__ uint4* slot(uint4* stage, int pass) {
    const int down = pass * SPAN, in_swizzle = SWIZZLED ? down % 8 : 0;
    return stage + input_slot(threadIdx.x / SLICE + in_swizzle, threadIdx.x % SLICE) +
           (down - in_swizzle) * INPUT_PITCH;
  }

  // Each of these starts one of `parts` even shares of a slice's copies.
  __device__ __forceinline__ void start_input(Copies& copies, int slice, uint4* stage, int part = 0,
                                              int parts = 1) const {
    if (THREADS % SLICE != 0 && threadIdx.x >= SPAN * SLICE) return;
    const unsigned row = threadIdx.x / SLICE, chunk = threadIdx.x % SLICE;
    const unsigned depth = slice * SLICE + chunk;
    // The depth runs by group of chunks, then tap, then chunk.
    const unsigned run = (DEPTH_GROUP % SLICE == 0 ? slice * SLICE : depth) / DEPTH_GROUP;
    const int tap = run % TAPS;
    const int within = TAPS == 1 ? depth : depth - (run - run / TAPS) * DEPTH_GROUP;
    const int dy = tap / KERNEL_WIDTH * DILATION_Y, dx = tap % KERNEL_WIDTH * DILATION_X;

    const Source source(inputs, within);
    const int offset = (dy * IN_WIDTH + dx) * source.pitch + within;
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; ++pass) {
      const int down = pass * SPAN;
      if (pass % parts != part || (down + SPAN > BLOCK_ROWS && row + down >= BLOCK_ROWS)) continue;
      const bool inside =
          POINTWISE || (unsigned(ys[pass] + dy) < IN_HEIGHT && unsigned(xs[pass] + dx) < IN_WIDTH);
      const bool valid = exists[pass] && inside && (DEPTH % SLICE == 0 || depth < DEPTH);
      copies.start<!POINTWISE, POINTWISE || !ZERO_POINTS>(
          pass, slot(stage, pass), source.base + (corners[pass] * source.pitch + offset), valid,
          source.zero);
    }
  }

  // Multiplies the chunks that this thread copied, once they have landed, by their image's gate.
  __device__ __forceinline__ void await_and_gate(int slice, uint4* stage) const {
    constexpr bool TWO_IMAGES = HEIGHT * WIDTH >= BLOCK_ROWS;  // at most, in a tile
    constexpr int GATES = TWO_IMAGES ? 2 : ROW_PASSES;
    const int depth = min(int(slice * SLICE + threadIdx.x % SLICE), DEPTH - 1);
    uint4 gates[GATES];
#pragma unroll
    for (int index = 0; index < GATES; ++index) {
      const int image = images[TWO_IMAGES ? index * (ROW_PASSES - 1) : index];
      gates[index] = inputs.at[GATED][image * DEPTH + depth];
    }
    await_copies<AHEAD - 1>();
    if (THREADS % SLICE != 0 && threadIdx.x >= SPAN * SLICE) return;
#pragma unroll
    for (int pass = 0; pass < ROW_PASSES; ++pass) {
      if (pass * SPAN + SPAN > BLOCK_ROWS && threadIdx.x / SLICE + pass * SPAN >= BLOCK_ROWS) break;
      const Chunk gate(!TWO_IMAGES ? gates[pass % GATES]
                       : images[pass] == images[0] ? gates[0] : gates[GATES - 1]);
      Chunk value(*slot(stage, pass));
#pragma unroll
      for (int p = 0; p < 4; ++p) value.pairs[p] = __hmul2(value.pairs[p], gate.pairs[p]);
      *slot(stage, pass) = value.bits;
    }
  }

  __device__ __forceinline__ void start_weights(Copies& copies, int slice, uint4* stage,
                                                int part = 0, int parts = 1) const {
    if (THREADS % SLICE != 0 && threadIdx.x >= SPAN * SLICE) return;
    const int chunk = threadIdx.x / SPAN, column = threadIdx.x % SPAN,
              depth = slice * SLICE + chunk;
    const uint4* source = weights + (depth * 8 * CHUNKS + first_column + column);
    uint4* target = stage + (BLOCK_ROWS * INPUT_PITCH + chunk * BLOCK_COLUMNS + column);
#pragma unroll
    for (int pass = 0; pass < COLUMN_PASSES; ++pass) {
      const int across = pass * SPAN;
      if ((ROW_PASSES + pass) % parts != part) continue;
      if (across + SPAN > BLOCK_COLUMNS && column + across >= BLOCK_COLUMNS) continue;
      const bool valid =
          (DEPTH % SLICE == 0 || depth < DEPTH) &&
          (CHUNKS % BLOCK_CHUNKS == 0 || first_column + column + across < 8 * CHUNKS);
      copies.start<false, true>(ROW_PASSES + pass, target + across, source + across, valid, 0);
    }
  }
};
