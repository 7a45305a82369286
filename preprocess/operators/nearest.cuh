// The source pixel nearest to a target pixel: the twin of `_nearest` in host_resample.py.
// A target on the border of two pixels goes where floating point takes it: in Pillow, which adds
// the step up, or for legacy centres in OpenCV, which multiplies by a reciprocal.
__device__ __forceinline__ int nearest_pixel(int target, int count, int extent, bool half_pixel) {
  const unsigned long long position = (2ULL * target + half_pixel) * extent, pixel = 2ULL * count;
  if (position % pixel) return position / pixel;
  if (!half_pixel) return target * (1 / ((double)count / extent));
  const double step = (double)extent / count;
  double sum = step / 2;
#pragma unroll 1
  for (int i = 0; i < target; ++i) sum += step;
  return sum;
}
