// The little that the kernels need of the standard library. NVRTC has no headers, but knows these functions.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#define PP_INLINE __forceinline__
#define PP_INLINE_LAMBDA
#define PP_ROLLED _Pragma("unroll 1")  // unrolling costs registers, and so threads, and gains nothing
#define PP_UNROLLED_ON_HOST PP_ROLLED
#else
#include <math.h>
#include <stdint.h>
#include <string.h>
#define PP_ROLLED
#if defined(__GNUC__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)  // a checking build would take minutes
#define PP_INLINE inline __attribute__((always_inline))
#define PP_INLINE_LAMBDA __attribute__((always_inline))
#define PP_UNROLLED_ON_HOST _Pragma("GCC unroll 8")
#else
#define PP_INLINE inline
#define PP_UNROLLED_ON_HOST
#define PP_INLINE_LAMBDA
#endif
#endif
