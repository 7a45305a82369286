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

// Sets the flag of each range whose source and target differ. The work is shared out as above.
// Addresses are multiples of 16, and a size is any number of bytes.
extern "C" __global__ void __launch_bounds__(THREADS) compare_ranges(const Range* ranges,
                                                                     int* flags) {
  const Range range = ranges[blockIdx.y];
  const unsigned long long first = blockIdx.x * THREADS + threadIdx.x, count = range.size / 16;
  unsigned difference = 0;
  for (unsigned long long i = first; i < count; i += gridDim.x * THREADS) {
    const uint4 a = reinterpret_cast<const uint4*>(range.source)[i];
    const uint4 b = reinterpret_cast<const uint4*>(range.target)[i];
    difference |= (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
  }
  if (const unsigned long long i = count * 16 + first; i < range.size) {
    difference |= reinterpret_cast<const unsigned char*>(range.source)[i] ^
                  reinterpret_cast<const unsigned char*>(range.target)[i];
  }
  if (difference) flags[blockIdx.y] = 1;
}
