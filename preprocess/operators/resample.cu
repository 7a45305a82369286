// Separable resampling with any filter. A blur ahead of it is folded into the same weights, so the
// pixels are read once and no intermediate image exists. Axis 0 is vertical, axis 1 horizontal.
#include "nearest.cuh"
#include "output.cuh"

constexpr int LINE_VALUES = 24 * THREADS;  // of a blended row, in shared memory at a time

// An axis's windows: the first source pixel of each target pixel, then the weights, tap by tap.
struct Windows {
  int* first;
  float* weights;
  int count, length;

  __device__ Windows(const Resampling& job, int axis)
      : first((int*)job.windows[axis]),
        weights((float*)job.windows[axis] + job.target_size[axis]),
        count(job.target_size[axis]),
        length(job.window_length[axis]) {}

  __device__ float& weight(int target, int tap) const {
    return weights[(long long)tap * count + target];
  }
};

__device__ __forceinline__ long long floor_divide(long long value, long long divisor) {
  return value / divisor - (value % divisor < 0);
}

__device__ __forceinline__ int reflect_101(int index, int extent) {
  if (index >= 0 && index < extent) return index;
  const int period = max(2 * extent - 2, 1), phase = abs(index) % period;
  return min(phase, period - phase);
}

// A thread owns one target row or column of one job, and writes its window. Positions are whole
// numbers of 1/(2·target) pixel, so that the taps are exactly those of host_resample.py.
extern "C" __global__ void __launch_bounds__(THREADS)
    weigh_windows(const Resampling* jobs, const float* tables) {
  const Resampling& job = jobs[blockIdx.y];
  const int axis = blockIdx.z, target = blockIdx.x * THREADS + threadIdx.x;
  const Windows windows(job, axis);
  if (target >= windows.count) return;

  const int extent = job.source_size[axis], radius = job.blur_radius[axis];
  const long long pixel = 2LL * windows.count;
  const long long position = (2LL * target + job.half_pixel) * extent;
  const long long centre = position - job.half_pixel * windows.count;
  const long long unit = job.antialias ? max(pixel, 2LL * extent) : pixel;
  const long long reach = job.reach * unit;
  const int low = reach ? floor_divide(centre - reach, pixel) + 1
                        : nearest_pixel(target, windows.count, extent, job.half_pixel);
  const int high = reach ? floor_divide(centre + reach - 1, pixel) : low;
  const int first = min(max(low - radius, 0), extent - windows.length);
  windows.first[target] = first;
  for (int tap = 0; tap < windows.length; ++tap) windows.weight(target, tap) = 0;

  const float* table = tables + job.table;
  const float steps = STEPS / (float)unit;
  const float falloff = -0.5f / (job.blur_sigma[axis] * job.blur_sigma[axis]);
  double total = 0;  // a float would drift over the thousands of taps of a deep shrink
  for (int tap = low; tap <= high; ++tap) {
    const int inside = min(max(tap, 0), extent - 1);
    if (job.antialias && tap != inside) continue;
    float weight = 1;
    if (reach) {
      const float at = fabsf((float)(tap * pixel - centre)) * steps;
      const int entry = (int)at;
      const float below = __ldg(table + entry);
      weight = fmaf(at - entry, __ldg(table + entry + 1) - below, below);
    }
    for (int offset = -radius; offset <= radius; ++offset) {
      const float share = weight * expf(falloff * offset * offset);
      windows.weight(target, reflect_101(inside + offset, extent) - first) += share;
      total += share;
    }
  }
  for (int tap = 0; tap < windows.length; ++tap) windows.weight(target, tap) /= (float)total;
}

// Two full-rate instructions, where the conversion instruction runs at an eighth of the rate.
__device__ __forceinline__ float byte_as_float(unsigned word, int byte) {
  return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + byte)) - 8388608.f;
}

// The vertical pass over `bytes` adjacent bytes in whole words. A thread loads all its words
// of two rows before it uses any.
__device__ __forceinline__ void blend_words(const char* top, long long pitch, int bytes,
                                            const Windows& rows, int y, float* line) {
  constexpr int SHARE = LINE_VALUES / 4 / THREADS;
  const int own = bytes / 4 - (int)threadIdx.x;  // word i is this thread's if i·THREADS is less
  const char* row = top + 4 * threadIdx.x;
  const float* weights = &rows.weight(y, 0);
  float4 sums[SHARE] = {};
#pragma unroll 1
  for (int tap = 0; tap < rows.length; tap += 2, row += 2 * pitch, weights += 2 * rows.count) {
    unsigned words[2][SHARE];
    float weight[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const bool exists = tap + k < rows.length;
      weight[k] = exists ? __ldg(weights + k * rows.count) : 0;
#pragma unroll
      for (int i = 0; i < SHARE; ++i) {
        const unsigned* word = (const unsigned*)(row + k * pitch) + i * THREADS;
        words[k][i] = exists && i * THREADS < own ? __ldg(word) : 0;
      }
    }
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (i * THREADS >= own) break;
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        sums[i].x = fmaf(weight[k], byte_as_float(words[k][i], 0), sums[i].x);
        sums[i].y = fmaf(weight[k], byte_as_float(words[k][i], 1), sums[i].y);
        sums[i].z = fmaf(weight[k], byte_as_float(words[k][i], 2), sums[i].z);
        sums[i].w = fmaf(weight[k], byte_as_float(words[k][i], 3), sums[i].w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < SHARE; ++i) ((float4*)line)[i * THREADS + threadIdx.x] = sums[i];
}

// The same sums in the same order, for any type and strides.
template <class Element, int CHANNELS>
__device__ __forceinline__ void blend_pixels(const char* top, long long pitch, long long stride,
                                             int pixels, const Windows& rows, int y, float* line) {
  for (int x = threadIdx.x; x < pixels; x += THREADS) {
    float sums[CHANNELS] = {};
#pragma unroll 4
    for (int tap = 0; tap < rows.length; ++tap) {
      const Element* pixel = (const Element*)(top + tap * pitch + x * stride);
      const float weight = __ldg(&rows.weight(y, tap));
      for (int c = 0; c < CHANNELS; ++c) sums[c] = fmaf(weight, (float)__ldg(pixel + c), sums[c]);
    }
    for (int c = 0; c < CHANNELS; ++c) line[x * CHANNELS + c] = sums[c];
  }
}

template <class Element, int CHANNELS>
__device__ __forceinline__ void resample_run(const Resampling& job, const Output& output,
                                             float* line) {
  const int runs = (job.canvas_size[1] + THREADS - 1) / THREADS;
  const int canvas_y = blockIdx.x / runs, canvas_left = blockIdx.x % runs * THREADS;
  if (canvas_y >= job.canvas_size[0]) return;
  const Windows rows(job, 0), columns(job, 1);
  const int y = canvas_y - job.target_origin[0];
  const int left = canvas_left - job.target_origin[1], x = left + threadIdx.x;
  const bool inside = y >= 0 && y < rows.count && x >= 0 && x < columns.count;
  float levels[CHANNELS];
  for (int c = 0; c < CHANNELS; ++c) levels[c] = inside ? 0 : output.fill[c];

  if (y >= 0 && y < rows.count && left + THREADS > 0 && left < columns.count) {
    const long long pitch = job.source_stride[0], stride = job.source_stride[1];
    const bool aligned_rows = sizeof(Element) == 1 && stride == CHANNELS && pitch % 4 == 0;
    const bool inner_rows = rows.first[y] > 0 && rows.first[y] + rows.length < job.source_size[0];
    const int first = inside ? columns.first[x] : 0;
    const int end = columns.first[min(left + THREADS, columns.count) - 1] + columns.length;
    const char* top = (const char*)job.source + rows.first[y] * pitch;
    constexpr int PIECE = (LINE_VALUES - 4) / CHANNELS;
    for (int start = columns.first[max(left, 0)]; start < end; start += PIECE) {
      const int pixels = min(PIECE, end - start);
      const char* corner = top + start * stride;
      const int offset = (unsigned long long)corner & 3, bytes = (offset + pixels * CHANNELS + 3) & ~3;
      // The last word may overhang a row's end, but not the source's.
      const bool by_words =
          aligned_rows && (inner_rows || bytes - offset <= (job.source_size[1] - start) * CHANNELS);
      const int skew = by_words ? offset : 0;
      if (by_words) blend_words(corner - skew, pitch, bytes, rows, y, line);
      else blend_pixels<Element, CHANNELS>(corner, pitch, stride, pixels, rows, y, line);
      __syncthreads();
      const int taps = inside ? min(columns.length, start + pixels - first) : 0;
#pragma unroll 4
      for (int tap = max(start - first, 0); tap < taps; ++tap) {
        const float weight = __ldg(&columns.weight(x, tap));
        const float* blended = line + skew + (first + tap - start) * CHANNELS;
        for (int c = 0; c < CHANNELS; ++c) levels[c] = fmaf(weight, blended[c], levels[c]);
      }
      __syncthreads();
    }
  }
  const int canvas_x = canvas_left + threadIdx.x;
  char* row = (char*)job.canvas + canvas_y * job.canvas_pitch;
  if (canvas_x < job.canvas_size[1]) store_pixel(output, row, canvas_x, levels);
}

template <class Element>
__device__ __forceinline__ void resample(const Resampling* jobs, const Output& output) {
  __shared__ __align__(16) float line[LINE_VALUES];
  const Resampling& job = jobs[blockIdx.y];
  if (output.channels == 3) resample_run<Element, 3>(job, output, line);
  else if (output.channels == 1) resample_run<Element, 1>(job, output, line);
  else if (output.channels == 2) resample_run<Element, 2>(job, output, line);
  else resample_run<Element, 4>(job, output, line);
}

// A block owns THREADS adjacent pixels in one row of a job's canvas, and a thread one of them. The
// block blends the source's rows into shared memory, a piece at a time; each thread then adds what
// its window covers of that piece.
extern "C" __global__ void __launch_bounds__(THREADS, 12)
    resample_bytes(const Resampling* jobs, Output output) {
  resample<unsigned char>(jobs, output);
}

// As resample_bytes, for a float32 source.
extern "C" __global__ void __launch_bounds__(THREADS)
    resample_floats(const Resampling* jobs, Output output) {
  resample<float>(jobs, output);
}
