// Reading and writing gradients and weights as float32, whatever holds them.
#pragma once

#include "lanes.h"
#include "table.h"

namespace pp {
namespace {

template <class L>
struct Formats {
  using F = typename L::F;
  using U = typename L::U;

  static PP_INLINE U magnitude(F x) { return bit_cast<U>(x) & 0x7fffffffu; }

  // Adding to a NaN's bits could carry into the sign, so all NaNs become the plain one first.
  static PP_INLINE U roundable(F x) {
    return L::if_less(U{} + 0x7f800000u, magnitude(x), U{} + 0x7fc00000u, bit_cast<U>(x));
  }

  static PP_INLINE F load(const void* base, Dtype type, int64_t i) {
    if (!L::takes_halves || type == Dtype::f32) return L::load(static_cast<const float*>(base) + i);
    const uint16_t* words = static_cast<const uint16_t*>(base) + i;
    return type == Dtype::f16 ? L::load_half(words) : bit_cast<F>(L::load(words) << 16u);
  }

  static PP_INLINE void store(void* base, Dtype type, int64_t i, F x) {
    if (!L::takes_halves || type == Dtype::f32) return L::store(static_cast<float*>(base) + i, x);
    uint16_t* words = static_cast<uint16_t*>(base) + i;
    if (type == Dtype::f16) return L::store_half(words, x);
    const U bits = roundable(x);
    L::store(words, (bits + 0x7fffu + (bits >> 16u & 1u)) >> 16u);
  }

  static PP_INLINE bool has_master(const Entry& e) { return L::takes_halves && e.master; }

  // The weight always wins: where something else has written it, the master follows.
  static PP_INLINE F load_weight(const Entry& e, int64_t i) {
    const F weight = load(e.weight, e.weight_type, i);
    if (!has_master(e)) return weight;
    if (e.weight_type == Dtype::f16) {
      const F master = L::load(static_cast<const float*>(e.master) + i);
      const U difference = bit_cast<U>(L::round_to_half(master)) ^ bit_cast<U>(weight);
      return L::if_less(U{}, difference, weight, master);
    }
    const U remainder = (L::load(static_cast<const uint16_t*>(e.master) + i) ^ 0x8000u) - 0x8000u;
    // A negative remainder left behind a weight that was set to zero would wrap round to NaN.
    return bit_cast<F>(bit_cast<U>(weight) + L::if_less(U{}, magnitude(weight), remainder, U{}));
  }

  static PP_INLINE void store_weight(const Entry& e, int64_t i, F x) {
    if (has_master(e) && e.weight_type == Dtype::bf16) {
      // Ties round away from zero: to even, the remainder could be +32768, which needs 17 bits.
      const U bits = roundable(x);
      L::store(static_cast<uint16_t*>(e.weight) + i, (bits + 0x8000u) >> 16u);
      L::store(static_cast<uint16_t*>(e.master) + i, bits);
      return;
    }
    if (has_master(e)) L::store(static_cast<float*>(e.master) + i, x);
    store(e.weight, e.weight_type, i, x);
  }
};

}  // namespace
}  // namespace pp
