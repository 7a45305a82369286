// Integer and floating-point intrinsics. The approximate ones (__expf, rsqrtf) are exact here.
#pragma once

namespace emulator {

template <class To, class From> To bits(From value) { return __builtin_bit_cast(To, value); }
template <class T> T clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}
// The GPU's conversions saturate, and turn NaN into 0.
inline int to_int(double value) { return value == value ? clamp(value, -0x1p31, 0x1p31 - 1) : 0; }
inline unsigned to_uint(double value) { return value == value ? clamp(value, 0., 0x1p32 - 1) : 0; }

}  // namespace emulator

#define EMULATE_UNARY(name)                              \
  extern "C" float name##f(float);                       \
  extern "C" double name(double);                        \
  inline float name(float x) { return name##f(x); }
#define EMULATE_BINARY(name)                             \
  extern "C" float name##f(float, float);                \
  extern "C" double name(double, double);                \
  inline float name(float x, float y) { return name##f(x, y); }
EMULATE_UNARY(fabs) EMULATE_UNARY(floor) EMULATE_UNARY(ceil) EMULATE_UNARY(trunc)
EMULATE_UNARY(round) EMULATE_UNARY(rint) EMULATE_UNARY(nearbyint) EMULATE_UNARY(sqrt)
EMULATE_UNARY(exp) EMULATE_UNARY(exp2) EMULATE_UNARY(expm1) EMULATE_UNARY(log) EMULATE_UNARY(log2)
EMULATE_UNARY(log1p) EMULATE_UNARY(sin) EMULATE_UNARY(cos) EMULATE_UNARY(tanh) EMULATE_UNARY(erf)
EMULATE_BINARY(fmin) EMULATE_BINARY(fmax) EMULATE_BINARY(pow) EMULATE_BINARY(fmod)
EMULATE_BINARY(copysign) EMULATE_BINARY(nextafter)
extern "C" {
float fmaf(float, float, float);
double fma(double, double, double);
float ldexpf(float, int);
long lrintf(float);
long lroundf(float);
}
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> auto abs(T x) { return x <= 0 ? 0 - x : +x; }
template <class A, class B> auto min(A a, B b) {
  const decltype(a + b) x = a, y = b;
  return x < y || y != y ? x : y;
}
template <class A, class B> auto max(A a, B b) {
  const decltype(a + b) x = a, y = b;
  return x > y || y != y ? x : y;
}
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.f) : 0; }
#define EMULATE_ROUNDED(letter, T, fused)                            \
  inline T __##letter##add_rn(T x, T y) { return x + y; }            \
  inline T __##letter##sub_rn(T x, T y) { return x - y; }            \
  inline T __##letter##mul_rn(T x, T y) { return x * y; }            \
  inline T __##letter##div_rn(T x, T y) { return x / y; }            \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }                 \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }              \
  inline T __##fused##_rn(T x, T y, T z) { return fused(x, y, z); }
EMULATE_ROUNDED(f, float, fmaf)
EMULATE_ROUNDED(d, double, fma)

#define EMULATE_TO_INTEGER(mode, rounded)                                                  \
  inline int __float2int_##mode(float x) { return emulator::to_int(rounded(x)); }          \
  inline int __double2int_##mode(double x) { return emulator::to_int(rounded(x)); }        \
  inline unsigned __float2uint_##mode(float x) { return emulator::to_uint(rounded(x)); }   \
  inline unsigned __double2uint_##mode(double x) { return emulator::to_uint(rounded(x)); }
EMULATE_TO_INTEGER(rn, rint)
EMULATE_TO_INTEGER(rz, trunc)
EMULATE_TO_INTEGER(rd, floor)
EMULATE_TO_INTEGER(ru, ceil)
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __double2float_rn(double x) { return x; }
inline double __int2double_rn(int x) { return x; }
inline int __float_as_int(float x) { return emulator::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline float __int_as_float(int x) { return emulator::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bits<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::bits<double>(x); }

inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __brev(unsigned x) {
  x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
  x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
  return __builtin_bswap32((x & 0x0F0F0F0F) << 4 | (x >> 4 & 0x0F0F0F0F));
}
inline int __mulhi(int a, int b) { return long(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return size_t(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const size_t bytes = size_t(high) << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (size_t(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (size_t(high) << 32 | low) >> min(shift, 32u);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift & 31);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift & 31);
}
inline int __vimin_s32_relu(int a, int b) { return max(min(a, b), 0); }

#define EMULATE_DOT(Word, Byte, Short)                                                     \
  inline Word __dp4a(Word a, Word b, Word sum) {                                           \
    for (int i = 0; i < 4; ++i) sum += Byte(a >> 8 * i) * Byte(b >> 8 * i);                \
    return sum;                                                                            \
  }                                                                                        \
  inline Word __dp2a_lo(Word a, Word b, Word sum) {                                        \
    return sum + Short(a) * Byte(b) + Short(a >> 16) * Byte(b >> 8);                       \
  }                                                                                        \
  inline Word __dp2a_hi(Word a, Word b, Word sum) { return __dp2a_lo(a, b >> 16, sum); }
namespace emulator {
using s8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
}  // namespace emulator
EMULATE_DOT(int, emulator::s8, short)
EMULATE_DOT(unsigned, emulator::u8, emulator::u16)

// SIMD within a word: `result` is computed from each pair of parts, a and b.
#define EMULATE_PARTS(name, Part, result)                                    \
  inline unsigned name(unsigned x, unsigned y) {                             \
    constexpr int width = 8 * sizeof(Part), ones = (1 << width) - 1;         \
    unsigned word = 0;                                                       \
    for (int shift = 0; shift < 32; shift += width) {                        \
      const int a = Part(x >> shift), b = Part(y >> shift);                  \
      word |= unsigned((result) & ones) << shift;                            \
    }                                                                        \
    return word;                                                             \
  }
#define EMULATE_UNSIGNED(name, result) \
  EMULATE_PARTS(__v##name##4, emulator::u8, result) EMULATE_PARTS(__v##name##2, emulator::u16, result)
#define EMULATE_SIGNED(name, result) \
  EMULATE_PARTS(__v##name##4, emulator::s8, result) EMULATE_PARTS(__v##name##2, short, result)
#define EMULATE_BOTH(name, result) EMULATE_UNSIGNED(name##u, result) EMULATE_SIGNED(name##s, result)
EMULATE_UNSIGNED(add, a + b) EMULATE_UNSIGNED(sub, a - b)
EMULATE_UNSIGNED(addus, min(a + b, ones)) EMULATE_UNSIGNED(subus, max(a - b, 0))
EMULATE_SIGNED(addss, emulator::clamp(a + b, ~(ones / 2), ones / 2))
EMULATE_SIGNED(subss, emulator::clamp(a - b, ~(ones / 2), ones / 2))
EMULATE_UNSIGNED(avgu, (a + b + 1) >> 1) EMULATE_UNSIGNED(haddu, (a + b) >> 1)
EMULATE_UNSIGNED(cmpeq, -(a == b)) EMULATE_UNSIGNED(cmpne, -(a != b))
EMULATE_UNSIGNED(seteq, a == b) EMULATE_UNSIGNED(setne, a != b)
EMULATE_BOTH(cmpgt, -(a > b)) EMULATE_BOTH(cmpge, -(a >= b))
EMULATE_BOTH(cmplt, -(a < b)) EMULATE_BOTH(cmple, -(a <= b))
EMULATE_BOTH(min, min(a, b)) EMULATE_BOTH(max, max(a, b)) EMULATE_BOTH(absdiff, abs(a - b))
