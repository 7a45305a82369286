// Half precision. Each operation is done in a wider type and rounded once.
#pragma once

struct __half {
  _Float16 value;
  __half() = default;
  template <class T, class = decltype(T() % 1)>
  __half(T number) : value(float(number)) {}
  __half(float number) : value(number) {}
  __half(double number) : value(number) {}
  operator float() const { return value; }
};
struct alignas(4) __half2 {
  __half x, y;
  __half2() = default;
  __half2(__half low, __half high) : x(low), y(high) {}
};
using half = __half;
using half2 = __half2;

inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half __double2half(double x) { return x; }
inline half __int2half_rn(int x) { return x; }
inline half __uint2half_rn(unsigned x) { return x; }
inline half __ushort2half_rn(unsigned short x) { return x; }
inline float __half2float(half x) { return x; }
inline int __half2int_rn(half x) { return __float2int_rn(x); }
inline unsigned short __half_as_ushort(half x) { return emulator::bits<unsigned short>(x); }
inline short __half_as_short(half x) { return emulator::bits<short>(x); }
inline half __ushort_as_half(unsigned short x) { return emulator::bits<half>(x); }
inline half __short_as_half(short x) { return emulator::bits<half>(x); }

inline half2 make_half2(half low, half high) { return {low, high}; }
inline half2 __halves2half2(half low, half high) { return {low, high}; }
inline half2 __half2half2(half x) { return {x, x}; }
inline half2 __float2half2_rn(float x) { return {x, x}; }
inline half2 __floats2half2_rn(float low, float high) { return {low, high}; }
inline half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
inline half __low2half(half2 pair) { return pair.x; }
inline half __high2half(half2 pair) { return pair.y; }
inline float __low2float(half2 pair) { return pair.x; }
inline float __high2float(half2 pair) { return pair.y; }
inline half2 __low2half2(half2 pair) { return {pair.x, pair.x}; }
inline half2 __high2half2(half2 pair) { return {pair.y, pair.y}; }
inline half2 __lows2half2(half2 a, half2 b) { return {a.x, b.x}; }
inline half2 __highs2half2(half2 a, half2 b) { return {a.y, b.y}; }
inline half2 __lowhigh2highlow(half2 pair) { return {pair.y, pair.x}; }

#define EMULATE_HALF(name, result)                     \
  inline half name(half x, half y) {                   \
    const float a = x, b = y;                          \
    return result;                                     \
  }                                                    \
  inline half2 name##2(half2 x, half2 y) { return {name(x.x, y.x), name(x.y, y.y)}; }
#define EMULATE_HALF_OPERATOR(name, sign)                                  \
  EMULATE_HALF(name, a sign b)                                             \
  inline half operator sign(half a, half b) { return name(a, b); }         \
  inline half2 operator sign(half2 a, half2 b) { return name##2(a, b); }   \
  inline half& operator sign##=(half& a, half b) { return a = a sign b; }  \
  inline half2& operator sign##=(half2& a, half2 b) { return a = a sign b; }
EMULATE_HALF_OPERATOR(__hadd, +)
EMULATE_HALF_OPERATOR(__hsub, -)
EMULATE_HALF_OPERATOR(__hmul, *)
EMULATE_HALF_OPERATOR(__hdiv, /)
EMULATE_HALF(__hmin, min(a, b))
EMULATE_HALF(__hmax, max(a, b))

#define EMULATE_HALF_COMPARISON(name, sign)                           \
  inline bool name(half a, half b) { return float(a) sign float(b); } \
  inline half2 name##2(half2 a, half2 b) { return {float(name(a.x, b.x)), float(name(a.y, b.y))}; } \
  inline unsigned name##2_mask(half2 a, half2 b) {                    \
    return name(a.x, b.x) * 0xFFFFu | name(a.y, b.y) * 0xFFFF0000u;   \
  }
EMULATE_HALF_COMPARISON(__heq, ==)
EMULATE_HALF_COMPARISON(__hgt, >)
EMULATE_HALF_COMPARISON(__hge, >=)
EMULATE_HALF_COMPARISON(__hlt, <)
EMULATE_HALF_COMPARISON(__hle, <=)

inline bool __hisnan(half x) { return isnan(float(x)); }
inline half __habs(half x) { return fabsf(x); }
inline half __hneg(half x) { return -float(x); }
inline half2 __hneg2(half2 pair) { return {__hneg(pair.x), __hneg(pair.y)}; }
inline half __hfma(half a, half b, half c) {
  // Converting a double is slow, and needed only if the float sum may have been rounded onto a tie.
  const float sum = float(a) * float(b) + float(c);
  if (__float_as_uint(sum) & 0xFFF || sum == 0) return sum;
  return double(float(a) * float(b)) + double(float(c));
}
inline half2 __hfma2(half2 a, half2 b, half2 c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
inline half2 __hfma2_sat(half2 a, half2 b, half2 c) {
  return __hmin2(__hmax2(__hfma2(a, b, c), __float2half2_rn(0)), __float2half2_rn(1));
}
inline half2 __hfma2_relu(half2 a, half2 b, half2 c) {
  return __hmax2(__hfma2(a, b, c), __float2half2_rn(0));
}
