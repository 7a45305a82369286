// Barriers, warp intrinsics and atomics.
#pragma once

namespace emulator {

// Every lane's value, valid until this lane's next warp-wide operation.
template <class T> struct Lanes {
  const Deposits& deposits;
  bool has(int source) const { return deposits.present >> source & 1; }
  const T& operator[](int source) const {
    return *reinterpret_cast<const T*>(deposits.slots[source]);
  }
};

// Waits for the lanes in `mask` that have not exited; each deposits a value.
template <class T> Lanes<T> gather(unsigned mask, const T& value) {
  static_assert(sizeof(T) <= SLOT_BYTES);
  return {exchange(mask, &value, sizeof(T))};
}

// CUDA leaves the value from an absent lane undefined; here it is junk.
template <class T> T shuffle(unsigned mask, T value, int source) {
  const auto lanes = gather(mask, value);
  if (lanes.has(source)) return lanes[source];
  memset(&value, 0x7F, sizeof value);
  return value;
}

template <class T, class Test> unsigned lanes_where(unsigned mask, T value, Test test) {
  const auto lanes = gather(mask, value);
  unsigned found = 0;
  for (int i = 0; i < 32; ++i) found |= unsigned(lanes.has(i) && test(lanes[i])) << i;
  return found;
}

template <class T> struct Identity { using type = T; };
template <class T> using Same = typename Identity<T>::type;

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(false); }
inline int __syncthreads_count(int vote) { return emulator::barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote).yes > 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(!vote).yes == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::gather(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { emulator::yield(); }
#define __activemask() emulator::converged_lanes()

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane & -width) | (source & (width - 1)));
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = emulator::lane, source = lane - (delta & 31);
  return emulator::shuffle(mask, value, source < (lane & -width) ? lane : source);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = emulator::lane, source = lane + (delta & 31);
  return emulator::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = emulator::lane, source = lane ^ (flip & 31);
  return emulator::shuffle(mask, value, source > (lane | (width - 1)) ? lane : source);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return emulator::lanes_where(mask, vote, [](int other) { return other != 0; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::lanes_where(mask, value, [=](T other) { return other == value; });
}

#define EMULATE_REDUCE(name, combined)                                  \
  template <class T> T __reduce_##name##_sync(unsigned mask, T a) {     \
    const auto lanes = emulator::gather(mask, a);                       \
    for (int i = 0; i < 32; ++i)                                        \
      if (T b = lanes[i]; lanes.has(i) && i != emulator::lane) a = combined; \
    return a;                                                           \
  }
EMULATE_REDUCE(add, a + b)
EMULATE_REDUCE(min, min(a, b))
EMULATE_REDUCE(max, max(a, b))
EMULATE_REDUCE(and, a & b)
EMULATE_REDUCE(or, a | b)
EMULATE_REDUCE(xor, a ^ b)

// Fibers are never interrupted, so a plain read and write is atomic.
#define EMULATE_ATOMIC(name, updated)                                  \
  template <class T> T atomic##name(T* address, emulator::Same<T> b) { \
    const T a = *address;                                              \
    *address = updated;                                                \
    return a;                                                          \
  }                                                                    \
  template <class T> T atomic##name##_block(T* address, emulator::Same<T> b) { \
    return atomic##name(address, b);                                   \
  }
EMULATE_ATOMIC(Add, a + b)
EMULATE_ATOMIC(Sub, a - b)
EMULATE_ATOMIC(Min, min(a, b))
EMULATE_ATOMIC(Max, max(a, b))
EMULATE_ATOMIC(And, a & b)
EMULATE_ATOMIC(Or, a | b)
EMULATE_ATOMIC(Xor, a ^ b)
EMULATE_ATOMIC(Exch, b)
EMULATE_ATOMIC(Inc, a >= b ? 0 : a + 1)
EMULATE_ATOMIC(Dec, a == 0 || a > b ? b : a - 1)

template <class T> T atomicCAS(T* address, emulator::Same<T> expected, emulator::Same<T> value) {
  const T found = *address;
  if (found == expected) *address = value;
  else emulator::yield();  // the caller may be spinning on a lock
  return found;
}
