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

template <bool REUSED>
void copy_async(uint4* target, const uint4* source, bool valid) {
  auto& copies = emulator::copies_by_thread[threadIdx.x];
  assert(copies.started - copies.landed < copies.CAPACITY);
  copies.ring[copies.started++ % copies.CAPACITY] = {target, valid ? *source : uint4{},
                                                     copies.groups};
  *target = {~0u, ~0u, ~0u, ~0u};
}

template <bool REUSED>
void copy_async_if(uint4* target, const uint4* source, bool valid) {
  if (valid) copy_async<REUSED>(target, source, true);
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

__attribute__((noinline)) inline void store_rows(const uint4& matrices, bool all, uint4* row,
                                                 int offset) {
  const auto rows = emulator::gather(~0u, row + offset);
  for (int m = 0; m < (all ? 4 : 2); ++m)
    (&rows[8 * m + emulator::lane / 4]->x)[emulator::lane % 4] = (&matrices.x)[m];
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

inline void sync_warpgroup(int team) {
  static unsigned arrivals[4];
  for (const unsigned all = (arrivals[team]++ / 128 + 1) * 128; arrivals[team] < all;)
    emulator::yield();
}

struct Matrix {
  const uint4* base;
  int offset, second_chunk, eighth_row, row_pitch;

  // The swizzle is of address bits, as in the hardware.
  const uint4* at(int row, int chunk) const {
    assert(second_chunk >= 0 && (row_pitch == 1 || second_chunk == 1));
    const uint4* start = (const uint4*)emulator::dynamic_shared;
    const int slot =
        base - start + offset + row / 8 * eighth_row + row % 8 * row_pitch + chunk * second_chunk;
    return start + (slot ^ (slot >> 3 & row_pitch - 1));
  }
};

template <class Sum, int N>
__attribute__((noinline)) void start_product(Sum (&sums)[N][4], const Matrix& a, const Matrix& b) {
  for (int i = 0; i < 4 * N; ++i) {
    const int row = threadIdx.x / 32 % 4 * 16 + emulator::lane / 4 + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + emulator::lane % 4 * 2 + i % 2;
    for (int chunk = 0; chunk < 2; ++chunk)
      add_products(sums[i / 4][i % 4], a.at(row, chunk), b.at(column, chunk));
  }
}
