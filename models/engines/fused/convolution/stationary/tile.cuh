// A warpgroup's tile of output pixels, and the input pixels that it reads. Those are copied to
// shared memory once, and each tap is the same matrix at another address.
#include "../sources.cuh"
#if DEPTHWISE
#include "../joined.cuh"
#else
constexpr int FILTER_CHUNKS = 0;
#endif

// A tile is made of parts of 8×8 pixels. A FLAT convolution has no window, so it takes the whole
// batch for an image that is one pixel wide, and a part is 64 pixels of that.
constexpr int PARTS = PARTS_DOWN * PARTS_ACROSS;
constexpr int RESULT_ROWS = FLAT ? 64 * PARTS : 8 * PARTS_DOWN;
constexpr int RESULT_COLUMNS = FLAT ? 1 : 8 * PARTS_ACROSS;
constexpr int INPUT_ROWS = (RESULT_ROWS - 1) * STRIDE_Y + (KERNEL_HEIGHT - 1) * DILATION_Y + 1;
constexpr int INPUT_COLUMNS = (RESULT_COLUMNS - 1) * STRIDE_X + (KERNEL_WIDTH - 1) * DILATION_X + 1;

// A stage holds SLICE chunks of each input pixel, in planes of ROW_CHUNKS. A row's pixels
// are sorted by x % STRIDE_X, so that the eight which a tap reads are adjacent.
constexpr int SLICES = ceil_div(IN_CHUNKS, SLICE);
constexpr int PHASE_WIDTH = ceil_div(INPUT_COLUMNS, STRIDE_X), INPUT_PITCH = STRIDE_X * PHASE_WIDTH;
constexpr int STAGE_DEPTH = 2 * ceil_div(TAPS * SLICE, 2);
static_assert(PLANE_SIZE >= INPUT_ROWS * INPUT_PITCH * ROW_CHUNKS &&
                  STAGE_SIZE >= ceil_div(SLICE, ROW_CHUNKS) * PLANE_SIZE,
              "the launcher's stages are too small");

// Before the swizzle.
__host__ __device__ constexpr int input_slot(int y, int x, int chunk) {
  const int pixel = y * INPUT_PITCH + x % STRIDE_X * PHASE_WIDTH + x / STRIDE_X;
  return chunk / ROW_CHUNKS * PLANE_SIZE + pixel * ROW_CHUNKS + chunk % ROW_CHUNKS;
}

// What the tile's first pixel reads at this depth of a stage. An odd depth ends in a repeat.
__host__ __device__ constexpr int depth_slot(int depth) {
  if (depth == TAPS * SLICE) --depth;
  const int y = depth / SLICE / KERNEL_WIDTH, x = depth / SLICE % KERNEL_WIDTH;
  return input_slot(y * DILATION_Y, x * DILATION_X, depth % SLICE);
}

#if !DEPTHWISE
// Where a tile lies, if no depthwise layer needs it to overlap its neighbours.
struct Patch {
  static constexpr int DOWN = ceil_div(HEIGHT, RESULT_ROWS);
  static constexpr int ACROSS = ceil_div(WIDTH, RESULT_COLUMNS);
  int image, top, left;

  static __device__ unsigned tiles(int images) {
    return FLAT ? ceil_div(images * (HEIGHT * WIDTH), RESULT_ROWS) : images * (DOWN * ACROSS);
  }
  __device__ Patch(unsigned tile, int)
      : image(FLAT ? 0 : tile / (DOWN * ACROSS)),
        top((FLAT ? tile : tile / ACROSS % DOWN) * RESULT_ROWS),
        left(FLAT ? 0 : tile % ACROSS * RESULT_COLUMNS) {}
};
#endif

struct Tile : Patch {
  int height;  // of the input

  __device__ Tile(unsigned index, int images)
      : Patch(index, images), height(FLAT ? images * (HEIGHT * WIDTH) : IN_HEIGHT) {}

  // Sets `at` to pixel `row` of a part. If that is past the edge, it sets the nearest that is not,
  // and returns false.
  __device__ __forceinline__ bool locate(unsigned part, unsigned row, Position& at) const {
    if (FLAT) {
      const unsigned wanted = top + 64 * part + row, pixel = min(wanted, unsigned(height - 1));
      const unsigned within = pixel % (HEIGHT * WIDTH);
      at.image = pixel / (HEIGHT * WIDTH), at.y = within / WIDTH, at.x = within % WIDTH;
      return pixel == wanted;
    }
    const int y = top + part / PARTS_ACROSS * 8 + row / 8;
    const int x = left + part % PARTS_ACROSS * 8 + row % 8;
    at.image = image;
    at.y = HEIGHT % RESULT_ROWS ? min(y, HEIGHT - 1) : y;
    at.x = WIDTH % RESULT_COLUMNS ? min(x, WIDTH - 1) : x;
    return at.y == y && at.x == x;
  }

  // Starts this thread's share of the copies. It keeps to one chunk of one column, and goes down.
  __device__ __forceinline__ void start_copies(const Inputs& inputs, int slice,
                                               uint4* stage) const {
    constexpr int SOURCE_WIDTH = FLAT ? 1 : IN_WIDTH;
    constexpr int ROW = INPUT_COLUMNS * SLICE, ROWS_A_PASS = ROW < 128 ? 128 / ROW : 1;
#pragma unroll
    for (int first = 0; first < ROW; first += 128) {
      const unsigned index = first + threadIdx.x % 128;
      if (index >= ROWS_A_PASS * ROW) break;
      const unsigned row = ROWS_A_PASS > 1 ? index / ROW : 0;
      const unsigned column = index / SLICE % INPUT_COLUMNS, chunk = index % SLICE;
      const int y = top * STRIDE_Y - PAD_TOP + row, x = left * STRIDE_X - PAD_LEFT + column;
      const int within = slice * SLICE + chunk;
      const Source source(inputs, within);
      const uint4* from =
          source.base + (((image * IN_HEIGHT + y) * SOURCE_WIDTH + x) * source.pitch + within);
      const bool exists =
          unsigned(x) < SOURCE_WIDTH && (IN_CHUNKS % SLICE == 0 || within < IN_CHUNKS);
      const unsigned corner = input_slot(row, column, chunk);
      const auto each_row = [&](auto action) {
#pragma unroll
        for (int down = 0; down < INPUT_ROWS; down += ROWS_A_PASS) {
          if (down + ROWS_A_PASS > INPUT_ROWS && row + down >= INPUT_ROWS) break;
          // The swizzle repeats after 8 pixels, so most addresses differ by constants.
          const int pixels = down * INPUT_PITCH;
          const unsigned slot = corner + pixels % 8 * ROW_CHUNKS;
          action(stage + (slot ^ (slot >> 3 & (ROW_CHUNKS - 1))) + pixels / 8 * 8 * ROW_CHUNKS,
                 from + down * SOURCE_WIDTH * source.pitch, exists && unsigned(y + down) < height);
        }
      };
      if (FLAT || !ZERO_POINTS) {
        each_row([](uint4* to, const uint4* at, bool valid) { copy_async<false>(to, at, valid); });
        continue;
      }
      each_row([](uint4* to, const uint4* at, bool valid) { copy_async_if<false>(to, at, valid); });
      if (exists && y >= 0 && y - int(row) + INPUT_ROWS <= height) continue;
      const uint4 padding = make_uint4(source.zero, source.zero, source.zero, source.zero);
      each_row([&](uint4* to, const uint4*, bool valid) {
        if (!valid) *to = padding;
      });
    }
  }
};
