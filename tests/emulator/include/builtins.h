// What NVRTC supplies without an #include. No system header is used, so that none of its names leak
// into kernels. __global__, __shared__ and __launch_bounds__ are rewritten by cupy/_compiler.py.
#pragma once
#include "scheduler.h"

#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) assert(condition)
#define assert(condition) ((condition) ? void() : emulator::fail("assert(%s) failed", #condition))

using size_t = unsigned long;
using ptrdiff_t = long;
constexpr int warpSize = 32;

extern "C" {
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t);
void* memset(void*, int, size_t);
}

#define EMULATE_VECTORS(name, T)                                                \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define EMULATE_ALL_VECTORS(name, T) \
  EMULATE_VECTORS(name, T)           \
  struct name##3 { T x, y, z; };     \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }
EMULATE_ALL_VECTORS(char, signed char)
EMULATE_ALL_VECTORS(uchar, unsigned char)
EMULATE_ALL_VECTORS(short, short)
EMULATE_ALL_VECTORS(ushort, unsigned short)
EMULATE_ALL_VECTORS(int, int)
EMULATE_ALL_VECTORS(longlong, long long)
EMULATE_ALL_VECTORS(ulonglong, unsigned long long)
EMULATE_ALL_VECTORS(float, float)
EMULATE_ALL_VECTORS(double, double)
EMULATE_VECTORS(uint, unsigned)
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

#define EMULATE_LOAD(name) \
  template <class T> T name(const T* address) { return *address; }
#define EMULATE_STORE(name) \
  template <class T, class V> void name(T* address, V value) { *address = value; }
EMULATE_LOAD(__ldg) EMULATE_LOAD(__ldca) EMULATE_LOAD(__ldcg)
EMULATE_LOAD(__ldcs) EMULATE_LOAD(__ldcv) EMULATE_LOAD(__ldlu)
EMULATE_STORE(__stcg) EMULATE_STORE(__stcs) EMULATE_STORE(__stwb) EMULATE_STORE(__stwt)

[[noreturn]] inline void __trap() { emulator::fail("__trap()"); }

#include "arithmetic.h"
#include "cooperation.h"

namespace emulator {

inline thread_local char shared_anchor;
inline void touch_shared() { *static_cast<volatile char*>(&shared_anchor) = 0; }

template <class T> constexpr int parameter_code = sizeof(T);
template <> inline constexpr int parameter_code<float> = -4;
template <> inline constexpr int parameter_code<double> = -8;

template <class T> T load_argument(const void* bytes) {
  alignas(T) char aligned[sizeof(T)];
  memcpy(aligned, bytes, sizeof(T));
  return *reinterpret_cast<T*>(aligned);
}

template <auto function> struct Entry;
template <class... Parameters, void (*function)(Parameters...)> struct Entry<function> {
  template <int... i> static void call(void** arguments) {
    function(load_argument<Parameters>(arguments[i])...);
  }
  static constexpr int codes[] = {parameter_code<Parameters>..., 0};
  static constexpr Kernel kernel = {call<__integer_pack(int(sizeof...(Parameters)))...>,
                                    touch_shared, sizeof...(Parameters), codes};
};

constexpr int first(int value, int = 0, int = 0) { return value; }

}  // namespace emulator
