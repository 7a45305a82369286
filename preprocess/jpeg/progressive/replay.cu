// Stage 3: decodes each block's share of every scan, from the bits that the walk noted, and
// transforms it. Coefficients never leave the chip.
#include "../transform.cuh"
#include "image.cuh"

// A thread's coefficients in shared memory, in zig-zag order.
struct Block {
  short* column;
  int last = 0;  // none after it is nonzero

  __device__ short& operator[](int k) const { return column[k * GROUP_BLOCKS]; }
};

// The first bits of a band. False, here and below, if the symbols are unsound.
__device__ __forceinline__ bool start_band(Block& block, const Scan& scan, BitReader reader,
                                           const unsigned short* lookup, const Codes& codes) {
  for (int k = scan.first; k <= scan.last; ++k) {
    const unsigned bits = reader.peek();
    const Symbol symbol = read_symbol(lookup, codes, bits);
    if (symbol.ends_band()) break;
    reader.position += symbol.length() + symbol.size();
    k += symbol.zeros();
    if (k > scan.last || symbol.size() + scan.shift >= UNSOUND_SIZE) return false;
    block[k] = symbol.value(bits) * (1 << scan.shift);
    block.last = max(block.last, k);
  }
  return true;
}

// One more bit of a band. A turn of the loop is a coefficient, so that a warp keeps in step.
__device__ __forceinline__ bool refine_band(Block& block, const Scan& scan, BitReader reader,
                                            const unsigned short* lookup, const Codes& codes,
                                            bool ended) {
  const int bit = 1 << scan.shift, last_corrected = min(block.last, (int)scan.last);
  int zeros = -1, value = 0;  // so many zeros are still to pass before one takes the value
  for (int k = scan.first; k <= (ended ? last_corrected : scan.last); ++k) {
    unsigned bits = reader.peek();
    if (zeros < 0 && !ended) {
      const Symbol symbol = read_symbol(lookup, codes, bits);
      if (symbol.size() > 1) return false;
      ended = symbol.ends_band();
      zeros = ended ? -1 : symbol.zeros();
      value = !symbol.size() ? 0 : (int)(bits << symbol.length()) < 0 ? bit : -bit;
      const int length = symbol.length() + (ended ? symbol.zeros() : symbol.size());
      reader.position += length, bits <<= length;
    }
    const int known = block[k];
    if (known) {
      ++reader.position;
      if ((int)bits < 0) block[k] = known + (known > 0 ? bit : -bit);
    } else if (zeros-- == 0) {
      block[k] = value;
      block.last = max(block.last, k);
    }
  }
  return zeros < 0;
}

// The number in a scan of a component's block.
__device__ __forceinline__ int number_in(const Scan& scan, const ProgressiveJpeg& jpeg,
                                         int component, unsigned x, unsigned y) {
  if (scan.members == 1 << component) return y * jpeg.columns[component] + x;
  int before = 0, mcu_blocks = 0;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    if (c == component) before = mcu_blocks;
    if (scan.members >> c & 1) mcu_blocks += jpeg.across[c] * jpeg.down[c];
  }
  const unsigned across = jpeg.across[component], down = jpeg.down[component];
  const int mcu = y / down * jpeg.mcu_columns + x / across;
  return mcu * mcu_blocks + before + y % down * across + x % across;
}

// A block owns a group of one component, a thread one 8×8 block of it.
extern "C" __global__ void __launch_bounds__(GROUP_BLOCKS, 5)
    replay_blocks(const __grid_constant__ Batch batch) {
  __shared__ __align__(16) short coefficients[64][GROUP_BLOCKS];
  __shared__ int steps[64];

  const int* group_ends = (const int*)batch.group_ends;
  int index = 0;
  for (int base = 0; base < batch.count && index == base; base += GROUP_BLOCKS) {
    const int other = base + threadIdx.x;
    index += __syncthreads_count(other < batch.count && group_ends[other] <= blockIdx.x);
  }
  const Image image(batch, index);
  const ProgressiveJpeg& jpeg = image.jpeg;
  const int first = (blockIdx.x - (index ? group_ends[index - 1] : 0)) * GROUP_BLOCKS;
  const int component =
      jpeg.columns[1] ? (first >= image.first_block(1)) + (first >= image.first_block(2)) : 0;

  if (threadIdx.x < 64) {
    steps[threadIdx.x] = quantiser_step(image.file + jpeg.quantiser_at[component], threadIdx.x);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) ((uint4*)coefficients)[i * GROUP_BLOCKS + threadIdx.x] = uint4{};
  if (__syncthreads_or(threadIdx.x == 0 && image.flag)) return;
  const unsigned number = first - image.first_block(component) + threadIdx.x;
  const unsigned y = number / jpeg.columns[component], x = number % jpeg.columns[component];
  if (y >= jpeg.rows[component]) return;

  // Neighbours in a word belong to different warps, so each lane keeps to its own bank.
  Block block{&coefficients[0][threadIdx.x % 32 * 2 + threadIdx.x / 32 % 2 + threadIdx.x / 64 * 64]};
  bool sound = true;
  int dc = 0;
#pragma unroll 1
  for (int i = 0; i < jpeg.scan_count; ++i) {
    const Scan scan = image.scan(i);
    if (!(scan.members >> component & 1)) continue;
    const unsigned* words = image.words(scan);
    if (!scan.first) {
      const int own = number_in(scan, jpeg, component, x, y);
      if (scan.refines) {
        const int at =
            image.interval_start(scan, own / scan.interval_blocks) + own % scan.interval_blocks;
        dc |= (words[at / 32] >> (31 - at % 32) & 1) << scan.shift;
      } else {
        dc = image.notes(scan)[own] * (1 << scan.shift);
      }
      continue;
    }
    const int note = image.notes(scan)[number];
    const BitReader reader(words, note & ~IN_RUN);
    const unsigned short* lookup = image.state(i).lookups[component];
    const Codes& codes = image.state(i).codes[component];
    if (scan.refines) sound &= refine_band(block, scan, reader, lookup, codes, note & IN_RUN);
    else if (!(note & IN_RUN)) sound &= start_band(block, scan, reader, lookup, codes);
  }

  int values[64], total = 0;
#pragma unroll
  for (int k = 0; k < 64; ++k) {
    const int value = (k ? block[k] : (short)dc) * steps[k];  // libjpeg keeps DC in 16 bits
    values[ZIGZAG[k]] = value;
    total += min(abs(value), BOUND);
  }
  const unsigned pitch = 8 * jpeg.columns[component];
  unsigned char* target = (unsigned char*)image.scratch + jpeg.picture[component];
  sound &= write_samples<8>(values, total > SURELY_IN_BOUND, target + 8ULL * y * pitch + 8 * x, pitch);
  if (!sound || total >= BOUND) image.flag = 1;
}
