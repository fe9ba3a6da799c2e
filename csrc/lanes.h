// "Lanes" are the few operations that the rules need on a handful of values at once.
// Plain<N> is ordinary C++: it serves CUDA threads, the portable CPU loop and every tail.
#pragma once

#include "portable.h"

// Unnamed, because these headers are compiled once per instruction set, and the linker
// must not serve a portable caller with an AVX-512 copy of an inline function.
namespace pp {
namespace {

template <class To, class From>
PP_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

#ifdef __CUDACC_RTC__
PP_INLINE float half_to_float(uint32_t h) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(uint16_t(h)));
  return x;
}

PP_INLINE uint32_t float_to_half(float x) {
  uint16_t h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
}
#else
PP_INLINE float half_to_float(uint32_t h) {
  const uint32_t magnitude = h & 0x7fff, sign = (h & 0x8000) << 16;
  if (magnitude >= 0x7c00) return bit_cast<float>(sign | 0x7f800000 | magnitude << 13);
  const float value = magnitude < 0x400 ? float(magnitude) * 0x1p-24f
                                        : bit_cast<float>((magnitude << 13) + (112u << 23));
  return bit_cast<float>(sign | bit_cast<uint32_t>(value));
}

PP_INLINE uint32_t float_to_half(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffff;
  const uint32_t sign = bits >> 16 & 0x8000;
  if (magnitude > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 0x477ff000) return sign | 0x7c00;
  // Beside 0.5, float32 has float16's subnormal spacing, so the addition does the rounding.
  if (magnitude < 0x38800000) return sign | (bit_cast<uint32_t>(fabsf(x) + 0.5f) - 0x3f000000);
  return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}
#endif

#define PP_EACH(Result, expression)              \
  Result r;                                      \
  for (int k = 0; k < N; ++k) r[k] = expression; \
  return r

template <class T, int N>
struct Pack {
  T v[N];
  PP_INLINE T& operator[](int k) { return v[k]; }
  PP_INLINE T operator[](int k) const { return v[k]; }
#define PP_OPERATOR(op)                                                      \
  PP_INLINE Pack operator op(Pack b) const { PP_EACH(Pack, v[k] op b[k]); } \
  PP_INLINE Pack operator op(T b) const { PP_EACH(Pack, v[k] op b); }
  PP_OPERATOR(+) PP_OPERATOR(-) PP_OPERATOR(*) PP_OPERATOR(/)
  PP_OPERATOR(&) PP_OPERATOR(^) PP_OPERATOR(<<) PP_OPERATOR(>>)
#undef PP_OPERATOR
};

// With `Aligned`, a pack moves in accesses of up to 16 bytes, and its address must be a multiple of theirs.
template <int N, bool Aligned = false>
struct Plain {
  static constexpr int width = N;
  static constexpr bool needs_alignment = Aligned;
  using F = Pack<float, N>;
  using U = Pack<uint32_t, N>;
  template <class T>
  struct alignas(!Aligned ? sizeof(T) : sizeof(T) * N < 16 ? sizeof(T) * N : 16) Memory {
    T v[N];
  };

  static PP_INLINE void foresee(const void*, int64_t) {}
  template <class To, class T>
  static PP_INLINE To read(const T* from) {
    const Memory<T> memory = *reinterpret_cast<const Memory<T>*>(from);
    PP_EACH(To, memory.v[k]);
  }
  template <class T, class From>
  static PP_INLINE void write(T* to, From x) {
    Memory<T> memory;
    for (int k = 0; k < N; ++k) memory.v[k] = T(x[k]);
    *reinterpret_cast<Memory<T>*>(to) = memory;
  }
  static PP_INLINE F cached(const float* from) { return read<F>(from); }
  static PP_INLINE F load(const float* from) { return read<F>(from); }
  static PP_INLINE U load(const uint16_t* from) { return read<U>(from); }
  static PP_INLINE U load(const uint8_t* from) { return read<U>(from); }
  static PP_INLINE void store(uint8_t* to, U x) { write(to, x); }
  static PP_INLINE void store(float* to, F x) { write(to, x); }
  static PP_INLINE void store(uint16_t* to, U x) { write(to, x); }
  static PP_INLINE F load_half(const uint16_t* from) {
    const U h = load(from);
    PP_EACH(F, half_to_float(h[k]));
  }
  static PP_INLINE void store_half(uint16_t* to, F x) {
    U h;
    for (int k = 0; k < N; ++k) h[k] = float_to_half(x[k]);
    store(to, h);
  }
  static PP_INLINE F round_to_half(F x) { PP_EACH(F, half_to_float(float_to_half(x[k]))); }
  static PP_INLINE F sqrt(F x) { PP_EACH(F, sqrtf(x[k])); }
  static PP_INLINE uint32_t largest(U x) {
    for (int k = 1; k < N; ++k) x[0] = x[k] > x[0] ? x[k] : x[0];
    return x[0];
  }
  template <class V>
  static PP_INLINE V larger(V a, V b) { PP_EACH(V, a[k] < b[k] ? b[k] : a[k]); }
  template <class V>
  static PP_INLINE V smaller(V a, V b) { PP_EACH(V, a[k] < b[k] ? a[k] : b[k]); }
  static PP_INLINE U if_nan(F x, U yes, U no) { PP_EACH(U, x[k] != x[k] ? yes[k] : no[k]); }
  // Lane by lane: a < b ? yes : no.
  template <class V, class R>
  static PP_INLINE R if_less(V a, V b, R yes, R no) { PP_EACH(R, a[k] < b[k] ? yes[k] : no[k]); }
};
#undef PP_EACH

}  // namespace
}  // namespace pp
