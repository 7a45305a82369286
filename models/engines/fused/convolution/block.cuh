// What a block of conv.cu owns: its pixels, and the layout of its shared memory.
#include "../kernel/output.cuh"
#include "sources.cuh"
#if DEPTHWISE
#include "joined.cuh"
#else
constexpr int FILTER_CHUNKS = 0;
#endif

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
constexpr int BLOCK_ROWS = WARPS_DOWN * WARP_ROWS;
constexpr int BLOCK_CHUNKS = WARPS_ACROSS * WARP_CHUNKS;
constexpr int BLOCK_COLUMNS = 8 * BLOCK_CHUNKS;
constexpr int COLUMN_BLOCKS = ceil_div(CHUNKS, BLOCK_CHUNKS);
constexpr int SLICES = ceil_div(DEPTH, SLICE);
constexpr bool POINTWISE = DEPTH == IN_CHUNKS && PAD_TOP == 0 && PAD_LEFT == 0 &&
                           (HEIGHT - 1) * STRIDE_Y < IN_HEIGHT && (WIDTH - 1) * STRIDE_X < IN_WIDTH;

// Shared memory holds the depthwise filters, each channel's scale and bias if INT8, and then the
// stages of the pipeline, which the results replace or, if PERSISTENT, follow. Eight consecutive
// rows lie in different banks: by a swizzle where a row is a power of two, or else by an odd pitch.
constexpr bool SWIZZLED = (SLICE & (SLICE - 1)) == 0;
constexpr int INPUT_PITCH = SWIZZLED ? SLICE : SLICE | 1;
constexpr int RESULT_PITCH = (FLOAT_RESULTS ? 2 : 1) * BLOCK_CHUNKS | 1;
constexpr int STAGE_SIZE = BLOCK_ROWS * INPUT_PITCH + SLICE * BLOCK_COLUMNS;
constexpr int SCALES_START = FILTER_CHUNKS * BLOCK_CHUNKS, SCALES_SIZE = INT8 * 4 * BLOCK_CHUNKS;
constexpr int STAGES_START = ceil_div(SCALES_START + SCALES_SIZE, 64) * 64;  // as swizzles need
constexpr int STAGES_END = STAGES_START + (SLICES < STAGES ? SLICES : STAGES) * STAGE_SIZE;
constexpr int RESULTS_START = PERSISTENT ? STAGES_END : STAGES_START;
static_assert(16 * STAGES_END <= SHARED_BYTES &&
                  16 * (RESULTS_START + BLOCK_ROWS * RESULT_PITCH) <= SHARED_BYTES,
              "the launcher gives too little shared memory");

// A thread's team of TEAM warps. The shuffle tells the compiler that a warp agrees on it.
template <int TEAM>
__device__ __forceinline__ int team_index() {
  const int team = threadIdx.x / (32 * TEAM);
  return THREADS == 32 * TEAM ? 0 : TEAM == 1 ? team : __shfl_sync(~0u, team, 0);
}

__device__ __forceinline__ int input_slot(int row, int chunk) {
  if (SWIZZLED) chunk ^= SLICE >= 8 ? row & 7 : (row * SLICE >> 3) & (SLICE - 1);
  return row * INPUT_PITCH + chunk;
}

struct Pixel {
  int image, y, x;
  bool exists;
};

#if DEPTHWISE
// A block's rows are a patch of one image.
struct Rows : Patch {
  __device__ Rows(unsigned block, int images) : Patch(block, images) {}
  __device__ int image_of(unsigned) const { return image; }
  __device__ Pixel operator[](unsigned row) const {
    return {image, top + int(row / PATCH_WIDTH), left + int(row % PATCH_WIDTH),
            row < PATCH_HEIGHT * PATCH_WIDTH};
  }
};
#else
// A block's rows are consecutive pixels of the batch.
struct Rows {
  unsigned first, end;

  static __device__ unsigned tiles(int images) {
    return ceil_div(images * (HEIGHT * WIDTH), BLOCK_ROWS);
  }
  // The row itself or, if it is past the tile or the batch, the last that is not.
  __device__ int nearest(unsigned row) const {
    return min(min(row, unsigned(BLOCK_ROWS - 1)), end - 1 - first);
  }
  __device__ int image_of(unsigned row) const { return (first + nearest(row)) / (HEIGHT * WIDTH); }
  __device__ Rows(unsigned block, int images)
      : first(block * BLOCK_ROWS), end(images * (HEIGHT * WIDTH)) {}
  __device__ Pixel operator[](unsigned row) const {
    const unsigned index = first + row, within = index % (HEIGHT * WIDTH);
    return {int(index / (HEIGHT * WIDTH)), int(within / WIDTH), int(within % WIDTH), index < end};
  }
};
#endif
