// Stage 5: decodes each block's DC difference, and makes running sums that ignore restarts.
#include "huffman.cuh"

constexpr int OWN_BLOCKS = CHUNK_BLOCKS / DC_THREADS;
static_assert(GROUP_BLOCKS % OWN_BLOCKS == 0 && OWN_BLOCKS % 2 == 0, "heads are written in pairs");

// Turns the chunks' own sums into the sums before them. All threads call it.
__device__ __forceinline__ void sum_chunks(int* sums, int chunks) {
  unsigned carry = 0;
  for (int base = 0; base < chunks; base += DC_THREADS) {
    const int chunk = base + threadIdx.x;
    const Scanned sum = sum_block(chunk < chunks ? __ldcg(sums + chunk) : 0);
    if (chunk < chunks) sums[chunk] = carry + sum.before;
    carry += sum.total;
  }
}

// A block owns a chunk of one component, a thread a few consecutive 8×8 blocks of it.
extern "C" __global__ void __launch_bounds__(DC_THREADS)
    sum_dc(const __grid_constant__ Batch batch) {
  __shared__ Codes codes;
  const Part component = part_of(batch, CHUNKS, blockIdx.x);
  const Jpeg& jpeg = component.jpeg();
  const Part scan{batch, component.image, jpeg.scan_of[component.index]};
  const int* table = (const int*)&component.coding().codes[component.table_set()][DC];
  if (threadIdx.x < sizeof(Codes) / 4) ((int*)&codes)[threadIdx.x] = table[threadIdx.x];

  const unsigned own_in_mcu = jpeg.across[component.index] * jpeg.down[component.index];
  const unsigned mcus = jpeg.mcus[scan.index], mcu_blocks = jpeg.mcu_blocks[scan.index];
  const unsigned interval_mcus = jpeg.interval_mcus[scan.index], order = jpeg.order[scan.index];
  int first_place = 0;
  while ((order >> 2 * first_place & 3) != component.index) ++first_place;
  const int chunk = blockIdx.x - component.first(CHUNKS);
  const unsigned first = chunk * CHUNK_BLOCKS + threadIdx.x * OWN_BLOCKS;

  int starts[OWN_BLOCKS];
  const int* ends = scan.block_ends();
  unsigned mcu = first / own_in_mcu, own = first % own_in_mcu;
#pragma unroll
  for (int i = 0; i < OWN_BLOCKS; ++i) {
    const unsigned place = first_place + own;
    if (mcu >= mcus || (!mcu && !place)) {
      starts[i] = 0;
    } else if (interval_mcus < mcus && !place && mcu % interval_mcus == 0) {
      starts[i] = scan.interval_ends()[mcu / interval_mcus - 1];
    } else {
      starts[i] = ends[mcu * mcu_blocks + place - 1];
    }
    if (++own == own_in_mcu) own = 0, ++mcu;
  }
  if (is_flagged(component)) return;

  const unsigned* words = scan.words();
  unsigned windows[OWN_BLOCKS], sums[OWN_BLOCKS], sum = 0;
#pragma unroll
  for (int i = 0; i < OWN_BLOCKS; ++i) {
    windows[i] = __funnelshift_l(words[(starts[i] >> 5) + 1], words[starts[i] >> 5], starts[i]);
  }
#pragma unroll
  for (int i = 0; i < OWN_BLOCKS; ++i) {
    const Symbol symbol = search(codes, windows[i] >> 16, false);
    const bool exists = first + i < mcus * own_in_mcu;
    if (exists && symbol.packed == Symbol::invalid(false).packed) component.flag() = 1;
    starts[i] += symbol.length();
    sums[i] = sum += symbol.value(windows[i]);
  }
  const Scanned in_chunk = sum_block(sum);
  if (first < mcus * own_in_mcu) {
    uint4* heads = (uint4*)(component.block_heads() + first);
#pragma unroll
    for (int i = 0; i < OWN_BLOCKS; i += 2) {
      heads[i / 2] = make_uint4(starts[i], in_chunk.before + sums[i],  //
                                starts[i + 1], in_chunk.before + sums[i + 1]);
    }
  }

  // Whichever of the component's chunks finishes last sees the sums of all.
  const int chunks = jpeg.work[CHUNKS][component.index];
  bool is_last = false;
  if (threadIdx.x == 0) {
    component.chunk_sums()[chunk] = in_chunk.total;
    __threadfence();
    is_last = atomicAdd(&component.coding().chunks_done[component.index], 1) == chunks - 1;
    __threadfence();
  }
  if (__syncthreads_or(is_last)) sum_chunks(component.chunk_sums(), chunks);
}
