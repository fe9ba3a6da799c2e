// Moments in 8 bits. _kernels/codes.py describes the encoding, and is the same in torch operations.
#pragma once

#include "formats.h"
#include "noise.h"

namespace pp {
namespace {

constexpr int kBlock = 64;

// One block's record, for a rule with a first moment, or with both.
template <int Moments, bool Logarithmic>
struct Codes {
  uint8_t first[kBlock * Moments];  // and then the second's
  uint32_t base, shift;

  static constexpr uint32_t lowest = 136, highest = Moments == 2 ? 2039 : lowest;

  // `decode` and `encode` work on some of the block's places, from `i` on. The pointers are to all its moments.
  template <class L, class F = typename L::F, class U = typename L::U>
  PP_INLINE void decode(F& m, F& v, int i) const {
    U level = U{} + lowest;
    if constexpr (Moments == 2) {
      level = L::load(first + kBlock + i) + (base + lowest);
      v = bit_cast<F>(level << 20u);
    }
    const F code = bit_cast<F>(L::load(first + i) ^ 0x4b000080u) - (0x1p23f + 128.0f);
    m = code * bit_cast<F>(((level >> 4u) + shift) << 23u);
  }

  // Chooses `base` and `shift`. Threads start at different places, so that they use different banks of shared memory.
  template <class L, class U = typename L::U>
  PP_INLINE void fit(const float* m, const float* v, int start) {
    U top{}, reach{};
    PP_ROLLED
    for (int k = 0; k < kBlock; k += L::width) {
      const int i = (start * L::width + k) & (kBlock - 1);
      U second{};
      if constexpr (Moments == 2) top = L::larger(top, second = magnitude<L>(L::cached(v + i)));
      const U exponent = (magnitude<L>(L::cached(m + i)) + 0x1ffffu) >> 23u;
      reach = L::larger(reach, exponent + 128u - L::larger(second >> 24u, U{} + (lowest >> 4u)));
    }
    const auto within = [](uint32_t x, uint32_t low, uint32_t high) { return (x < low ? low : x > high ? high : x) - low; };
    base = within((L::largest(top) + 0xfffffu) >> 20u, lowest + 255, 2039);
    shift = within(L::largest(reach), 134, 134 + 253 - (highest >> 4u));
  }

  template <class L, class F = typename L::F, class U = typename L::U>
  PP_INLINE void encode(const float* m, const float* v, int i, U noise) {
    U level = U{} + lowest;
    const uint32_t floor = base + lowest, unit = 254u - shift;
    if constexpr (Moments == 2) {
      level = (magnitude<L>(L::cached(v + i)) + (noise >> 12u)) >> 20u;
      level = L::smaller(L::larger(level, U{} + floor), U{} + highest);
      L::store(first + kBlock + i, level - floor);
    }
    // Beside this constant, float32 counts in steps of 1/256.
    const F fixed = L::cached(m + i) * bit_cast<F>((U{} + unit - (level >> 4u)) << 23u) + 0x1.8p15f;
    L::store(first + i, (bit_cast<U>(fixed) + (noise & 0xffu)) >> 8u);
  }
};

// The same for a lone moment of which only the sign counts.
template <>
struct Codes<1, true> {
  uint8_t first[kBlock];
  uint32_t base, unused;

  static constexpr uint32_t lowest = 136, highest = 2039;

  template <class L, class F = typename L::F, class U = typename L::U>
  PP_INLINE void decode(F& m, F&, int i) const {
    const U code = L::load(first + i), level = code & 127u, unless_zero = U{} - L::smaller(level, U{} + 1u);
    m = bit_cast<F>((((level + base) << 20u) & unless_zero) + ((code >> 7u) << 31u));
  }

  template <class L, class U = typename L::U>
  PP_INLINE void fit(const float* m, const float*, int start) {
    U top{};
    PP_ROLLED
    for (int k = 0; k < kBlock; k += L::width)
      top = L::larger(top, magnitude<L>(L::cached(m + ((start * L::width + k) & (kBlock - 1)))));
    const uint32_t level = (L::largest(top) + 0xfffffu) >> 20u;
    base = (level < lowest + 127 ? lowest + 127 : level > highest ? highest : level) - 127, unused = 0;
  }

  template <class L, class U = typename L::U>
  PP_INLINE void encode(const float* m, const float*, int i, U noise) {
    const auto value = L::cached(m + i);
    const U level = (L::smaller(magnitude<L>(value), U{} + (highest << 20u)) + (noise >> 12u)) >> 20u;
    L::store(first + i, (L::larger(level, U{} + base) - base) + ((bit_cast<U>(value) >> 31u) << 7u));
  }
};

template <class Rule>
using RecordOf = Codes<Rule::coded_moments, Rule::logarithmic>;

}  // namespace
}  // namespace pp
