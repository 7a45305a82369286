// Flips dense images of any pixel size.

// The 16 bytes that start `phase` bytes into a run of whole pixels, which is the run at `source`
// as it is or reversed. Only words that hold a byte of the run are read.
template <int PIXEL_BYTES, bool REVERSE>
__device__ __forceinline__ uint4 gather_run(const unsigned char* source, int phase) {
  constexpr int RUN = PIXEL_BYTES == 4 ? 20 : 18;
  const int skew = (unsigned long long)source & 3;
  const unsigned* aligned = (const unsigned*)(source - skew);
  unsigned loaded[6], run[5], turned[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) loaded[i] = __ldg(aligned + i);
  loaded[5] = skew + RUN > 20 ? __ldg(aligned + 5) : 0;
#pragma unroll
  for (int i = 0; i < 5; ++i) run[i] = __funnelshift_r(loaded[i], loaded[i + 1], 8 * skew);
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    int from[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int to = min(4 * i + k, RUN - 1), within = to % PIXEL_BYTES;
      from[k] = RUN - PIXEL_BYTES - (to - within) + within;
    }
    const auto pair = [&](int a, int b) {
      return __byte_perm(run[a / 4], run[b / 4], a % 4 | (4 + b % 4) << 4);
    };
    turned[i] = REVERSE ? __byte_perm(pair(from[0], from[1]), pair(from[2], from[3]), 0x5410) : run[i];
  }
  const auto word = [&](int i) { return __funnelshift_r(turned[i], turned[i + 1], 8 * phase); };
  return make_uint4(word(0), word(1), word(2), word(3));
}

template <class Unit>
__device__ __forceinline__ void copy_unit(const Flip& job, const unsigned char* source,
                                          unsigned char* target, long long byte) {
  if (byte < 0 || byte >= job.rows * job.row_bytes) return;
  const unsigned y = (unsigned)byte / job.row_bytes, at = (unsigned)byte - y * job.row_bytes;
  const unsigned row = (job.vertical ? job.rows - 1 - y : y) * job.row_bytes;
  const unsigned from = job.horizontal ? job.row_bytes - job.pixel_bytes - at + at % job.pixel_bytes * 2 : at;
  *(Unit*)(target + byte) = __ldg((const Unit*)(source + (row + from)));
}

// Writes the aligned 16 bytes from `begin` if they lie well inside one row.
template <int PIXEL_BYTES, bool REVERSE>
__device__ __forceinline__ bool copy_run(const Flip& job, const unsigned char* source,
                                         unsigned char* target, unsigned begin) {
  constexpr int RUN = PIXEL_BYTES == 4 ? 20 : 18;
  const unsigned y = job.rows == 1 ? 0 : begin / job.row_bytes, at = begin - y * job.row_bytes;
  const unsigned phase = at % PIXEL_BYTES, start = at - phase;
  if (start + RUN > job.row_bytes) return false;
  const unsigned row = (job.vertical ? job.rows - 1 - y : y) * job.row_bytes;
  const unsigned from = REVERSE ? job.row_bytes - RUN - start : start;
  if (row + from + RUN + 3 > job.rows * job.row_bytes) return false;  // its last word would overhang
  *(uint4*)(target + begin) = gather_run<PIXEL_BYTES, REVERSE>(source + row + from, phase);
  return true;
}

__device__ __forceinline__ void flip_image(const Flip& job, const unsigned char* source,
                                           unsigned char* target) {
  const long long size = job.rows * job.row_bytes;
  const long long begin = 16LL * (blockIdx.x * THREADS + threadIdx.x) - ((long long)target & 15);
  const int lane = threadIdx.x % 32;
  if (job.horizontal && job.pixel_bytes > 4) {  // float32, and so aligned
#pragma unroll
    for (int i = 0; i < 4; ++i) copy_unit<unsigned>(job, source, target, begin - 12 * lane + 128 * i);
    return;
  }
  const bool done = begin >= size || (begin >= 0 && (
      !job.horizontal        ? copy_run<1, false>(job, source, target, begin)
      : job.pixel_bytes == 3 ? copy_run<3, true>(job, source, target, begin)
      : job.pixel_bytes == 1 ? copy_run<1, true>(job, source, target, begin)
      : job.pixel_bytes == 2 ? copy_run<2, true>(job, source, target, begin)
                             : copy_run<4, true>(job, source, target, begin)));
  // The warp shares the bytes of the pieces left, since a small image waits for its slowest thread.
  for (unsigned left = __ballot_sync(~0u, !done); left; left &= left - 1) {
    const long long piece = begin + 16 * (__ffs(left) - 1 - lane);
    if (lane < 16) copy_unit<unsigned char>(job, source, target, piece + lane);
  }
}

// A thread owns one aligned 16-byte piece of the target of image blockIdx.y. The images are alike
// and follow one another.
extern "C" __global__ void __launch_bounds__(THREADS)
    flip_alike(const unsigned char* source, unsigned char* target, Flip job) {
  const long long offset = (long long)blockIdx.y * (job.rows * job.row_bytes);
  flip_image(job, source + offset, target + offset);
}

// As flip_alike, with a job for each image.
extern "C" __global__ void __launch_bounds__(THREADS) flip_each(const Flip* jobs) {
  const Flip job = jobs[blockIdx.y];
  flip_image(job, (const unsigned char*)job.source, (unsigned char*)job.target);
}
