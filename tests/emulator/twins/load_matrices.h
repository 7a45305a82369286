// Twins of the fused engine's ptx.cuh. A copy lands only when it is awaited, and spoils its target
// until then, so that a missing wait or an early reuse of a stage shows.
#pragma once
#include <cuda_fp16.h>

namespace emulator {

struct Copies {
  static constexpr unsigned CAPACITY = 256;
  struct {
    uint4* target;
    uint4 value;
    unsigned group;
  } ring[CAPACITY];
  unsigned started, landed, groups;
};
inline Copies copies_by_thread[1024];

}  // namespace emulator

inline void copy_or_fill(uint4* target, const uint4* source, bool valid, unsigned fill) {
  auto& copies = emulator::copies_by_thread[threadIdx.x];
  assert(copies.started - copies.landed < copies.CAPACITY);
  copies.ring[copies.started++ % copies.CAPACITY] = {
      target, valid ? *source : uint4{fill, fill, fill, fill}, copies.groups};
  *target = {~0u, ~0u, ~0u, ~0u};
}

template <bool REUSED>
void copy_async(uint4* target, const uint4* source, bool valid) {
  copy_or_fill(target, source, valid, 0);
}

inline void commit_copies() { ++emulator::copies_by_thread[threadIdx.x].groups; }

template <int PENDING>
void await_copies() {
  auto& copies = emulator::copies_by_thread[threadIdx.x];
  for (; copies.landed != copies.started; ++copies.landed) {
    const auto& copy = copies.ring[copies.landed % copies.CAPACITY];
    if (copies.groups - copy.group <= PENDING) break;
    *copy.target = copy.value;
  }
}

__attribute__((noinline)) inline void load_matrices(unsigned (&matrices)[4], const uint4* row,
                                                    int offset) {
  struct Row {
    unsigned pairs[4];
  };
  const auto rows = emulator::gather(~0u, emulator::bits<Row>(row[offset]));
  for (int m = 0; m < 4; ++m)
    matrices[m] = rows[8 * m + emulator::lane / 4].pairs[emulator::lane % 4];
}

__attribute__((noinline)) inline void load_matrices_transposed(unsigned (&matrices)[4],
                                                               const uint4* row, int offset) {
  struct Row {
    unsigned short halves[8];
  };
  const auto rows = emulator::gather(~0u, emulator::bits<Row>(row[offset]));
  const int first = emulator::lane % 4 * 2, column = emulator::lane / 4;
  for (int m = 0; m < 4; ++m)
    matrices[m] = rows[8 * m + first].halves[column] | rows[8 * m + first + 1].halves[column] << 16;
}

// Lane 4g + t holds, of a: rows g and g + 8 at depths 2t, 2t + 1, 2t + 8 and 2t + 9; of b: column g
// at those depths; of the sums: rows g and g + 8, columns 2t and 2t + 1.
__attribute__((noinline)) inline void multiply_add(float (&sums)[4], const unsigned (&a)[4],
                                                   unsigned b0, unsigned b1) {
  struct Fragments {
    float rows[2][4], column[4];
  };
  const auto pair = [](unsigned bits) { return emulator::bits<half2>(bits); };
  const auto lanes =
      emulator::gather(~0u, Fragments{{{pair(a[0]).x, pair(a[0]).y, pair(a[2]).x, pair(a[2]).y},
                                       {pair(a[1]).x, pair(a[1]).y, pair(a[3]).x, pair(a[3]).y}},
                                      {pair(b0).x, pair(b0).y, pair(b1).x, pair(b1).y}});
  for (int i = 0; i < 4; ++i) {
    for (int t = 0; t < 4; ++t) {
      const float* row = lanes[emulator::lane / 4 * 4 + t].rows[i / 2];
      const float* column = lanes[(emulator::lane % 4 * 2 + i % 2) * 4 + t].column;
      sums[i] += row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
    }
  }
}

// In bytes, a lane holds four depths in each register where it held two halves.
__attribute__((noinline)) inline void multiply_add(int (&sums)[4], const unsigned (&a)[4],
                                                   unsigned b0, unsigned b1) {
  struct Fragments {
    unsigned char rows[2][8];
    signed char column[8];
  };
  const unsigned words[] = {a[0], a[2], a[1], a[3], b0, b1};
  Fragments own;
  memcpy(&own, words, sizeof own);
  const auto lanes = emulator::gather(~0u, own);
  for (int i = 0; i < 4; ++i) {
    for (int t = 0; t < 4; ++t) {
      const auto& row = lanes[emulator::lane / 4 * 4 + t].rows[i / 2];
      const auto& column = lanes[(emulator::lane % 4 * 2 + i % 2) * 4 + t].column;
      for (int k = 0; k < 8; ++k) sums[i] += row[k] * column[k];
    }
  }
}

inline half2 round_relu(float low, float high) { return {low < 0 ? 0 : low, high < 0 ? 0 : high}; }

inline float quick_tanh(float x) { return tanhf(x); }
inline float quick_exp2(float x) { return exp2f(x); }
inline void admit_next_kernel() {}
inline void await_earlier_kernels() {}
inline void show_copies_to_products() {}
inline void begin_products() {}
inline void commit_products() {}
template <int PENDING>
void await_products() {}
template <class Sum>
void pin(Sum&) {}

inline void add_products(float& sum, const uint4* a, const uint4* b) {
  for (int k = 0; k < 8; ++k) sum += float(((const half*)a)[k]) * float(((const half*)b)[k]);
}
inline void add_products(int& sum, const uint4* a, const uint4* b) {
  for (int k = 0; k < 16; ++k) sum += ((const unsigned char*)a)[k] * ((const signed char*)b)[k];
}

// The swizzle is of address bits, as in the hardware. Rows are 4 or 8 chunks: SLICE, which is not
// defined yet, so a macro passes it.
template <int ROW_CHUNKS, class Sum, int N>
__attribute__((noinline)) void emulate_product(Sum (&sums)[N][4], const uint4* a, int a_offset,
                                               const uint4* b, int b_offset, int b_pitch) {
  const uint4* base = (const uint4*)emulator::dynamic_shared;
  for (int i = 0; i < 4 * N; ++i) {
    const int row = threadIdx.x / 32 % 4 * 16 + emulator::lane / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + emulator::lane % 4 * 2 + i % 2;
    for (int chunk = 0; chunk < 2; ++chunk) {
      const int slot = a - base + a_offset + row * ROW_CHUNKS + chunk;
      add_products(sums[i / 4][i % 4], base + (slot ^ (slot >> 3 & ROW_CHUNKS - 1)),
                   b + b_offset + chunk * b_pitch + column);
    }
  }
}
#define start_product emulate_product<SLICE>
