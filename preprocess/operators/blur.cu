// Gaussian blur of dense uint8 RGB images, 4×4 or larger, with windows of up to 7 pixels.
//
// A thread walks down a strip of rows with a group of four pixels (three words), keeping the last
// seven rows in registers. It blends them, gets three blended pixels from the lane on each side,
// and blends across. Nothing is rounded until the end.

constexpr int RADIUS = 3, WINDOW = 2 * RADIUS + 1;
constexpr int VALUES = 12, HALO = 3 * RADIUS;
constexpr int AHEAD = WINDOW - 1;  // rows whose loads are in flight: their latency is the limit

// A byte placed in bits 8 to 15 of this float is added to it, which converts in one instruction.
constexpr float OFFSET = 32768.f;
constexpr unsigned OFFSET_BITS = 0x47000000;
// Adding this leaves the rounded value in the lowest byte.
constexpr float ROUNDER = 12582912.f;

// Reads a group's rows. A group that overhangs the image loads the four pixels at that edge, which
// hold every reflected pixel that it needs, and rearranges them; no thread branches.
template <bool ALIGNED>
struct GroupReader {
  struct Row {
    unsigned words[ALIGNED ? 3 : 4];
    unsigned skew;
  };
  const unsigned char* top;
  int pitch, last_row;
  unsigned first_pick[3], second_pick[3];
  const unsigned* tail;  // the word that the image ends in, which cannot be read whole
  unsigned tail_bytes = 0;

  __device__ __forceinline__ GroupReader(const Blur& job, const unsigned char* source, int left) {
    const int loaded = min(max(left, 0), job.width - 4);
    top = source + 3 * loaded, pitch = 3 * job.width, last_row = job.height - 1;
    if constexpr (!ALIGNED) {
      const unsigned char* end = source + job.height * pitch;
      const int count = (unsigned long long)end & 3;
      tail = (const unsigned*)(end - count);
      for (int k = 1; k <= count; ++k) tail_bytes = tail_bytes << 8 | __ldg(end - k);
    }
#pragma unroll
    for (int word = 0; word < 3; ++word) {
      first_pick[word] = second_pick[word] = 0;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int value = 4 * word + k, x = abs(left + value / 3);
        const int from = 3 * min(max(min(x, 2 * job.width - 2 - x) - loaded, 0), 3) + value % 3;
        first_pick[word] |= (from & 7) << 4 * k;
        second_pick[word] |= (from < 8 ? k : from - 4) << 4 * k;
      }
    }
  }

  __device__ __forceinline__ Row load(int y) const {
    const unsigned char* start = top + (unsigned)(max(min(abs(y), 2 * last_row - y), 0) * pitch);
    Row row;
    row.skew = ALIGNED ? 0 : (unsigned long long)start & 3;
    const unsigned* words = (const unsigned*)(start - row.skew);
#pragma unroll
    for (int i = 0; i < 3; ++i) row.words[i] = __ldg(words + i);
    if constexpr (!ALIGNED) row.words[3] = words + 3 == tail ? tail_bytes : __ldg(words + 3);
    return row;
  }

  // Each value comes out with OFFSET added.
  __device__ __forceinline__ void unpack(Row row, float (&values)[VALUES]) const {
    unsigned* words = row.words;
    if constexpr (!ALIGNED) {
#pragma unroll
      for (int i = 0; i < 3; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * row.skew);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const unsigned word = pick(pick(words[0], words[1], first_pick[i]), words[2], second_pick[i]);
#pragma unroll
      for (int k = 0; k < 4; ++k)
        values[4 * i + k] = __uint_as_float(__byte_perm(word, OFFSET_BITS, 0x7404 + (k << 4)));
    }
  }

  static __device__ __forceinline__ unsigned pick(unsigned low, unsigned high, unsigned selectors) {
    return __byte_perm(low, high, selectors);
  }
};

// `blended` holds this thread's values after the vertical pass, from index HALO on.
__device__ __forceinline__ void blend_across(const Blur& job, float (&blended)[VALUES + 2 * HALO],
                                             unsigned (&words)[3]) {
#pragma unroll
  for (int i = 0; i < HALO; ++i) {
    blended[i] = __shfl_up_sync(~0u, blended[VALUES + i], 1);
    blended[HALO + VALUES + i] = __shfl_down_sync(~0u, blended[HALO + i], 1);
  }
  unsigned rounded[VALUES];
#pragma unroll
  for (int i = 0; i < VALUES; ++i) {
    float sum = job.across[0] * blended[HALO + i];
#pragma unroll
    for (int k = 1; k <= RADIUS; ++k)
      sum = fmaf(job.across[k], blended[HALO + i - 3 * k] + blended[HALO + i + 3 * k], sum);
    rounded[i] = __float_as_uint(sum + ROUNDER);
  }
#pragma unroll
  for (int i = 0; i < 3; ++i)
    words[i] = __byte_perm(__byte_perm(rounded[4 * i], rounded[4 * i + 1], 0x40),
                           __byte_perm(rounded[4 * i + 2], rounded[4 * i + 3], 0x40), 0x5410);
}

// ALIGNED: both images start on a word, and the width is a multiple of four.
template <bool ALIGNED>
__device__ __forceinline__ void blur_strip(const Blur& job, const unsigned char* source,
                                           unsigned char* target) {
  // Slots run along each strip in turn, with a group of reflected pixels at either end. A warp's
  // outer lanes repeat a slot of the neighbouring warps, and write nothing.
  const int lane = threadIdx.x % 32, warp = (blockIdx.x * THREADS + threadIdx.x) / 32;
  const unsigned slots = (job.width + 3) / 4 + 2;
  if (30 * warp / slots * job.strip_rows >= job.height) return;
  const unsigned slot = 30 * warp + lane;
  const int left = 4 * (int)(slot % slots) - 4, top = slot / slots * job.strip_rows;
  const bool writes = lane > 0 && lane < 31 && left >= 0 && left < job.width;
  const int rows_written = writes ? job.height - top : 0;
  const int pitch = 3 * job.width;
  unsigned char* out = target + (long long)top * pitch + 3 * left;

  const GroupReader<ALIGNED> reader(job, source, left);
  typename GroupReader<ALIGNED>::Row ahead[WINDOW];
  float rows[WINDOW][VALUES];
#pragma unroll
  for (int i = 0; i < WINDOW - 1; ++i) reader.unpack(reader.load(top - RADIUS + i), rows[i]);
#pragma unroll
  for (int i = 0; i < AHEAD; ++i) ahead[i] = reader.load(top + RADIUS + i);

  // Unrolled by the window, so that both rings are indexed by constants and stay in registers.
  for (int base = 0;; base += WINDOW) {
#pragma unroll
    for (int step = 0; step < WINDOW; ++step) {
      const int y = base + step;
      if (y >= job.strip_rows) return;
      reader.unpack(ahead[step], rows[(step + WINDOW - 1) % WINDOW]);
      ahead[(step + AHEAD) % WINDOW] = reader.load(top + RADIUS + min(y + AHEAD, job.strip_rows - 1));

      float blended[VALUES + 2 * HALO];
#pragma unroll
      for (int i = 0; i < VALUES; ++i) {
        float sum = fmaf(job.down[0], rows[(step + RADIUS) % WINDOW][i], -OFFSET);
#pragma unroll
        for (int k = 1; k <= RADIUS; ++k) {
          const float above = rows[(step + RADIUS - k) % WINDOW][i];
          sum = fmaf(job.down[k], above + rows[(step + RADIUS + k) % WINDOW][i], sum);
        }
        blended[HALO + i] = sum;
      }
      unsigned words[3];
      blend_across(job, blended, words);
      if (y < rows_written) {
#pragma unroll
        for (int i = 0; i < VALUES; i += ALIGNED ? 4 : 1) {
          if (ALIGNED) *(unsigned*)(out + i) = words[i / 4];
          else if (left + i / 3 < job.width) out[i] = words[i / 4] >> 8 * (i % 4);
        }
      }
      out += pitch;
    }
  }
}

// A warp owns 30 groups of one image, each over `strip_rows` rows; a thread owns one group. The
// images are alike and aligned, and follow one another.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    blur_alike(const unsigned char* source, unsigned char* target, Blur job) {
  const long long offset = 3LL * job.width * job.height * blockIdx.y;
  blur_strip<true>(job, source + offset, target + offset);
}

// As blur_alike, with a job for each image and any alignment.
extern "C" __global__ void __launch_bounds__(THREADS) blur_each(const Blur* jobs) {
  const Blur job = jobs[blockIdx.y];
  const unsigned char* source = (const unsigned char*)job.source;
  unsigned char* target = (unsigned char*)job.target;
  if ((job.source | job.target | job.width) & 3) blur_strip<false>(job, source, target);
  else blur_strip<true>(job, source, target);
}
