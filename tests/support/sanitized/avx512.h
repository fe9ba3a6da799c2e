// Lets an AVX2 processor run the 16-lane path of csrc/lanes_x86.h: each intrinsic is done in two halves.
#include <immintrin.h>
#include <string.h>

namespace {

template <class To, class Half, class From, class Work>
To in_halves(From from, Work work) {
  Half halves[2];
  static_assert(sizeof halves == sizeof from);
  memcpy(halves, &from, sizeof from);
  const decltype(work(halves[0])) results[] = {work(halves[0]), work(halves[1])};
  To to;
  static_assert(sizeof results == sizeof to);
  memcpy(&to, results, sizeof to);
  return to;
}

typedef unsigned char Bytes __attribute__((vector_size(16)));
typedef unsigned short Words __attribute__((vector_size(32)));
typedef unsigned Doubles __attribute__((vector_size(64)));

}  // namespace

#define __AVX512F__ 1
#undef _mm512_cvtps_ph
#define _mm512_sqrt_ps(x) in_halves<__m512, __m256>(x, [](__m256 h) { return _mm256_sqrt_ps(h); })
#define _mm512_cvtph_ps(x) in_halves<__m512, __m128i>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtps_ph(x, mode) in_halves<__m256i, __m256>(x, [](__m256 h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector(::Words(x), Doubles)
#define _mm512_cvtepi32_epi16(x) __m256i(__builtin_convertvector(Doubles(x), ::Words))
#define _mm512_cvtepu8_epi32(x) __builtin_convertvector(Bytes(x), Doubles)
#define _mm512_cvtepi32_epi8(x) __m128i(__builtin_convertvector(Doubles(x), Bytes))
