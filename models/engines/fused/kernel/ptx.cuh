// The instructions that CUDA C++ has no plain spelling for. Those of the tensor cores come from the
// table in instructions.py.
#include <cuda_fp16.h>
#ifdef __CUDA_ARCH__

#if __CUDA_ARCH__ >= 800
// Starts copying 16 bytes from global to shared memory, or 16 zeros unless `valid`.
// REUSED keeps them in L1, for a source that the block reads again.
template <bool REUSED>
__device__ __forceinline__ void copy_async(uint4* target, const uint4* source, bool valid) {
  const unsigned address = __cvta_generic_to_shared(target);
  const int size = valid ? 16 : 0;
  if (REUSED) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(size));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(size));
  }
}

// The same, but unless `valid` it leaves the target alone.
template <bool REUSED>
__device__ __forceinline__ void copy_async_if(uint4* target, const uint4* source, bool valid) {
  const unsigned address = __cvta_generic_to_shared(target);
#define COPY_IF(CACHE)                                                                          \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async." CACHE ".shared.global [%0]," \
               " [%1], 16; }" ::"r"(address), "l"(source), "r"(unsigned(valid)))
  if (REUSED) COPY_IF("ca");
  if (!REUSED) COPY_IF("cg");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for all but this thread's latest PENDING groups.
template <int PENDING>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else
// sm_75 has no asynchronous copies, so there they are done at once.
template <bool REUSED>
__device__ __forceinline__ void copy_async(uint4* target, const uint4* source, bool valid) {
  *target = valid ? *source : uint4{};
}
__device__ __forceinline__ void commit_copies() {}
template <int PENDING>
__device__ __forceinline__ void await_copies() {}
#endif

// Loads four 8×8 matrices of halves. Lane 8m + r names row r of matrix m, and lane 4r + p
// receives pair p of row r of each. Given apart, a constant offset goes into the instruction.
__device__ __forceinline__ void load_matrices(unsigned (&matrices)[4], const uint4* row,
                                              int offset) {
  const unsigned address = unsigned(__cvta_generic_to_shared(row)) + 16 * offset;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

// The same, but lane 4c + p receives rows 2p and 2p + 1 of column c.
__device__ __forceinline__ void load_matrices_transposed(unsigned (&matrices)[4], const uint4* row,
                                                         int offset) {
  const unsigned address = unsigned(__cvta_generic_to_shared(row)) + 16 * offset;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

#if __CUDA_ARCH__ >= 900
// The reverse, for four matrices or the first two.
__device__ __forceinline__ void store_rows(const uint4& matrices, bool all, uint4* row,
                                           int offset) {
  const unsigned address = unsigned(__cvta_generic_to_shared(row)) + 16 * offset;
  if (all) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w));
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address),
                 "r"(matrices.x), "r"(matrices.y));
  }
}
#endif

#ifdef MMA
// sums (16×8) += a (16 rows of 32 bytes) · b (8 columns of 32 bytes), across a warp.
__device__ __forceinline__ void multiply_add(SUM (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                             unsigned b1) {
  asm(MMA
      : MMA_SUM(sums[0]), MMA_SUM(sums[1]), MMA_SUM(sums[2]), MMA_SUM(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// Rounds two floats to halves, and raises negative ones to zero.
__device__ __forceinline__ __half2 round_relu(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned bits;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return reinterpret_cast<const __half2&>(bits);
#else
  return __floats2half2_rn(fmaxf(low, 0), fmaxf(high, 0));
#endif
}

// Right to 11 bits, as a half is.
__device__ __forceinline__ float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From sm_90, a kernel may start before those that it depends on have ended. It must call the
// second of these before it reads their results or writes anything.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// On sm_90 alone, four warps can multiply matrices that lie in shared memory, in the background.
#if WARPGROUPS
__device__ __forceinline__ void show_copies_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from reading a sum ahead of the wait for it.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ __forceinline__ void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

// Waits for the four warps of this thread's team.
__device__ __forceinline__ void sync_warpgroup(int team) {
  asm volatile("bar.sync %0, 128;" ::"r"(team + 1) : "memory");
}

// Rows of 32 bytes in shared memory. All but `base` count chunks, and are constants.
struct Matrix {
  const uint4* base;
  int offset;
  int second_chunk;  // from a row's first
  int eighth_row;    // from the first; the rows between are `row_pitch` apart
  int row_pitch;     // above 1, address bits 7 and up are swizzled into those of the chunk

  __device__ __forceinline__ unsigned long long descriptor() const {
    const unsigned start = (unsigned(__cvta_generic_to_shared(base)) >> 4 & 0x3FFF) + offset;
    const unsigned swizzle = row_pitch == 8 ? 1 : row_pitch == 4 ? 2 : row_pitch == 2 ? 3 : 0;
    unsigned long long both;  // joined by hand, or the compiler adds with a carry
    asm("mov.b64 %0, {%1, %2};"
        : "=l"(both)
        : "r"(start + (second_chunk << 16)), "r"(eighth_row | swizzle << 30));
    return both;
  }
};

// Starts sums (64 × 8·WARP_CHUNKS) += a (64 rows) · b (a row for each column of the sums).
__device__ __forceinline__ void start_product(SUM (&sums)[WARP_CHUNKS][4], const Matrix& a,
                                              const Matrix& b) {
  asm volatile(WGMMA : WGMMA_SUMS : "l"(a.descriptor()), "l"(b.descriptor()));
}
#endif
#endif
