// Copies a list of ranges in one launch. blockIdx.y owns a range; the blocks along x stride over
// it, and a thread moves 16 bytes at a time. Addresses and sizes are multiples of 16.
extern "C" __global__ void __launch_bounds__(THREADS) copy_ranges(const Range* ranges) {
  const Range range = ranges[blockIdx.y];
  const uint4* source = reinterpret_cast<const uint4*>(range.source);
  uint4* target = reinterpret_cast<uint4*>(range.target);
  const unsigned long long count = range.size / 16;
  for (unsigned long long i = blockIdx.x * THREADS + threadIdx.x; i < count;
       i += gridDim.x * THREADS) {
    target[i] = source[i];
  }
}
