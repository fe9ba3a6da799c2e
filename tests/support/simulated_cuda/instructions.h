// PTX's instructions, as ptx.py calls them: `mul.wide.s32 d, a, b` is `d = mul_wide<s32>(a, b)`.
// Every operand is the 64 bits of a register. An instruction that is missing here fails to compile.
#pragma once
#include "kernel.h"

namespace simulated::ptx {

#define INSTRUCTION inline __attribute__((always_inline)) Bits

using Bits = uint64_t;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
using f16 = _Float16;
using f32 = float;
using f64 = double;
using pred = bool;

template <class T>
constexpr bool is_float = T(0.5) > T(0) && T(0.5) < T(1);
template <class T>
constexpr int width = 8 * sizeof(T);

// A register's low bits as a value, and back. Signed values fill the register with their sign.
template <class T>
inline __attribute__((always_inline)) T as(Bits x) {
  if constexpr (!is_float<T>) return T(x);
  else if constexpr (sizeof(T) == 2) return __builtin_bit_cast(T, u16(x));
  else if constexpr (sizeof(T) == 4) return __builtin_bit_cast(T, u32(x));
  else return __builtin_bit_cast(T, x);
}
template <class T>
INSTRUCTION bits(T x) {
  if constexpr (!is_float<T>) return Bits(x);
  else if constexpr (sizeof(T) == 2) return __builtin_bit_cast(u16, x);
  else if constexpr (sizeof(T) == 4) return __builtin_bit_cast(u32, x);
  else return __builtin_bit_cast(u64, x);
}

// Defines an instruction by a formula over its operands a, b and c, which all have its type T.
#define FORMULA(name, result)                                      \
  template <class T>                                               \
  INSTRUCTION name(Bits first, Bits second = 0, Bits third = 0) {  \
    const T a = as<T>(first), b = as<T>(second), c = as<T>(third); \
    return bits(result);                                           \
  }

FORMULA(mov, a)
FORMULA(add, T(a + b))
FORMULA(sub, T(a - b))
FORMULA(mul, T(a * b))
FORMULA(mad, T(a * b + c))
FORMULA(div, T(a / b))
FORMULA(rem, T(a % b))
FORMULA(neg, T(-a))
FORMULA(rcp, T(1 / a))
FORMULA(abs, is_float<T> ? T(__builtin_fabs(a)) : a < 0 ? T(-a) : a)
FORMULA(sqrt, T(__builtin_sqrt(a)))
FORMULA(fma, sizeof(T) == 4 ? T(__builtin_fmaf(a, b, c)) : T(__builtin_fma(a, b, c)))
FORMULA(min, b != b || a < b ? a : b)  // a NaN gives way to the other operand
FORMULA(max, b != b || a > b ? a : b)
FORMULA(mul_wide, s64(u64(s64(a)) * u64(s64(b))))
FORMULA(and_, T(a & b))
FORMULA(or_, T(a | b))
FORMULA(xor_, T(a ^ b))
FORMULA(not_, T(a ^ T(-1)))
FORMULA(shl, u32(second) < width<T> ? T(u64(a) << u32(second)) : T(0))
FORMULA(shr, u32(second) < width<T> ? T(a >> u32(second)) : T(a < 0 ? -1 : 0))
FORMULA(selp, third ? a : b)

// With a NaN, the plain comparisons are false, and those that end in u are true.
FORMULA(setp_eq, a == b)
FORMULA(setp_ne, a < b || a > b)
FORMULA(setp_lt, a < b)
FORMULA(setp_le, a <= b)
FORMULA(setp_gt, a > b)
FORMULA(setp_ge, a >= b)
FORMULA(setp_equ, !(a < b || a > b))
FORMULA(setp_neu, a != b)
FORMULA(setp_ltu, !(a >= b))
FORMULA(setp_leu, !(a > b))
FORMULA(setp_gtu, !(a <= b))
FORMULA(setp_geu, !(a < b))
FORMULA(setp_nan, a != a || b != b)
FORMULA(setp_num, a == a && b == b)

template <class To, class From>
INSTRUCTION cvt(Bits x) {
  return bits(To(as<From>(x)));
}
template <class To, class From>
INSTRUCTION cvt_rzi(Bits x) {
  return bits(To(__builtin_trunc(as<From>(x))));
}

// Each hex digit of `choice` picks one of the eight bytes. With its top bit set, it picks that byte's sign.
template <class T>
INSTRUCTION prmt(Bits low, Bits high, Bits choice) {
  Bits result = 0;
  for (int place = 0; place < 4; ++place) {
    const int digit = choice >> 4 * place & 15;
    const u8 byte = (high << 32 | u32(low)) >> 8 * (digit & 7);
    result |= Bits(digit & 8 ? u8(s8(byte) >> 7) : byte) << 8 * place;
  }
  return result;
}

// The address of a load or store, once it is known to be aligned and inside an allocation.
template <class T, int count>
inline __attribute__((always_inline)) T* checked(const Thread& thread, Site& site, Bits address, bool writes) {
  constexpr u64 bytes = sizeof(T) * count;
  if (address % bytes || site.launch != thread.launch || address < site.begin || address + bytes > site.end)
    check_access(thread, site, address, bytes, writes);
  return reinterpret_cast<T*>(address);
}

}  // namespace simulated::ptx
