// Lanes in one AVX2 or AVX-512 register. Only the intrinsics differ between the two.
#pragma once

#include <immintrin.h>

#include "lanes.h"

namespace pp {
namespace {

struct Wide {
#ifdef __AVX512F__
  static constexpr int width = 16;
#else
  static constexpr int width = 8;
#endif
  static constexpr bool needs_alignment = false;
  typedef float F __attribute__((vector_size(4 * width)));
  typedef uint32_t U __attribute__((vector_size(4 * width)));

#ifdef __AVX512F__
  using Words = __m256i;
  static PP_INLINE F sqrt(F x) { return _mm512_sqrt_ps(x); }
  static PP_INLINE F from_half(Words h) { return _mm512_cvtph_ps(h); }
  static PP_INLINE Words to_half(F x) { return _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  static PP_INLINE U widen(Words h) { return U(_mm512_cvtepu16_epi32(h)); }
  static PP_INLINE Words narrow(U x) { return _mm512_cvtepi32_epi16(__m512i(x)); }
  static PP_INLINE U load(const uint8_t* from) { return U(_mm512_cvtepu8_epi32(read<__m128i>(from))); }
  static PP_INLINE void store(uint8_t* to, U x) { write(to, _mm512_cvtepi32_epi8(__m512i(x))); }
#else
  using Words = __m128i;
  static PP_INLINE F sqrt(F x) { return _mm256_sqrt_ps(x); }
  static PP_INLINE F from_half(Words h) { return _mm256_cvtph_ps(h); }
  static PP_INLINE Words to_half(F x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  static PP_INLINE U widen(Words h) { return U(_mm256_cvtepu16_epi32(h)); }
  static PP_INLINE Words narrow(U x) {
    const __m256i low = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi64x(0x0d0c090805040100));
    return _mm256_castsi256_si128(_mm256_permute4x64_epi64(low, 8));
  }
  static PP_INLINE U load(const uint8_t* from) { return U(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)))); }
  static PP_INLINE void store(uint8_t* to, U x) {
    const __m256i low = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
    write(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1))));
  }
#endif

  // Gains a few percent over the processor's own prefetching. An address past the end does no harm.
  static PP_INLINE void foresee(const void* from, int64_t bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes));
  }
  template <class V>
  static PP_INLINE V copy(const void* from) {
    V x;
    memcpy(&x, from, sizeof x);
    return x;
  }
  template <class V>
  static PP_INLINE V read(const void* from) {
    foresee(from, 512);
    return copy<V>(from);
  }
  // For what has just been written, and needs no foresight.
  static PP_INLINE F cached(const float* from) { return copy<F>(from); }
  template <class V>
  static PP_INLINE void write(void* to, V x) { memcpy(to, &x, sizeof x); }
  static PP_INLINE F load(const float* from) { return read<F>(from); }
  static PP_INLINE U load(const uint16_t* from) { return widen(read<Words>(from)); }
  static PP_INLINE void store(float* to, F x) { write(to, x); }
  static PP_INLINE void store(uint16_t* to, U x) { write(to, narrow(x)); }
  static PP_INLINE F load_half(const uint16_t* from) { return from_half(read<Words>(from)); }
  static PP_INLINE void store_half(uint16_t* to, F x) { write(to, to_half(x)); }
  static PP_INLINE F round_to_half(F x) { return from_half(to_half(x)); }
  static PP_INLINE uint32_t largest(U x) {
    __m128i parts[width / 4];
    memcpy(parts, &x, sizeof x);
    __m128i most = parts[0];
    for (const __m128i part : parts) most = _mm_max_epu32(most, part);
    most = _mm_max_epu32(most, _mm_shuffle_epi32(most, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epu32(most, _mm_shuffle_epi32(most, 0xb1)));
  }
  template <class V>
  static PP_INLINE V larger(V a, V b) { return a < b ? b : a; }
  template <class V>
  static PP_INLINE V smaller(V a, V b) { return a < b ? a : b; }
  static PP_INLINE U if_nan(F x, U yes, U no) { return x != x ? yes : no; }
  template <class V, class R>
  static PP_INLINE R if_less(V a, V b, R yes, R no) { return a < b ? yes : no; }
};

}  // namespace
}  // namespace pp
