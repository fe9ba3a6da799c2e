// Reading and writing gradients and weights as float32, whatever holds them.
#pragma once

#include "lanes.h"
#include "table.h"

namespace pp {
namespace {

template <class... Items>
struct List {};

template <class L>
PP_INLINE typename L::U magnitude(typename L::F x) {
  return bit_cast<typename L::U>(x) & 0x7fffffffu;
}

// Each dtype has `load` and `store` for plain values, and `join` and `split` for a weight with its master.
// The weight always wins: where something else has written it, the master follows.
struct Float32 {
  static constexpr const char* name = "Float32";
  static constexpr Dtype dtype = Dtype::f32;
  static constexpr int bytes = 4, master_bytes = 0;
  static constexpr float highest = 0x1.fffffep127f;

  template <class L>
  static PP_INLINE typename L::F load(const void* base, int64_t i) {
    return L::load(static_cast<const float*>(base) + i);
  }
  template <class L>
  static PP_INLINE void store(void* base, int64_t i, typename L::F x) {
    L::store(static_cast<float*>(base) + i, x);
  }
};

struct Float16 {
  static constexpr const char* name = "Float16";
  static constexpr Dtype dtype = Dtype::f16;
  static constexpr int bytes = 2, master_bytes = 4;
  static constexpr float highest = 65504.0f;

  template <class L>
  static PP_INLINE typename L::F load(const void* base, int64_t i) {
    return L::load_half(static_cast<const uint16_t*>(base) + i);
  }
  template <class L>
  static PP_INLINE void store(void* base, int64_t i, typename L::F x) {
    L::store_half(static_cast<uint16_t*>(base) + i, x);
  }
  template <class L, class F = typename L::F, class U = typename L::U>
  static PP_INLINE F join(const Entry& e, int64_t i) {
    const F weight = load<L>(e.weight, i), master = Float32::load<L>(e.master, i);
    return L::if_less(U{}, bit_cast<U>(L::round_to_half(master)) ^ bit_cast<U>(weight), weight, master);
  }
  template <class L>
  static PP_INLINE void split(const Entry& e, int64_t i, typename L::F x) {
    Float32::store<L>(e.master, i, x);
    store<L>(e.weight, i, x);
  }
};

struct BFloat16 {
  static constexpr const char* name = "BFloat16";
  static constexpr Dtype dtype = Dtype::bf16;
  static constexpr int bytes = 2, master_bytes = 2;
  static constexpr float highest = 0x1.fep127f;

  // Adding to a NaN's bits could carry into the sign, so all NaNs become the plain one first.
  template <class L, class U = typename L::U>
  static PP_INLINE U roundable(typename L::F x) {
    return L::if_nan(x, U{} + 0x7fc00000u, bit_cast<U>(x));
  }
  template <class L>
  static PP_INLINE typename L::F load(const void* base, int64_t i) {
    return bit_cast<typename L::F>(L::load(static_cast<const uint16_t*>(base) + i) << 16u);
  }
  template <class L>
  static PP_INLINE void store(void* base, int64_t i, typename L::F x) {
    const auto bits = roundable<L>(x);
    L::store(static_cast<uint16_t*>(base) + i, (bits + 0x7fffu + (bits >> 16u & 1u)) >> 16u);
  }
  template <class L>
  static PP_INLINE void store_at_random(void* base, int64_t i, typename L::F x, typename L::U noise) {
    L::store(static_cast<uint16_t*>(base) + i, (roundable<L>(x) + (noise & 0xffffu)) >> 16u);
  }
  template <class L, class F = typename L::F, class U = typename L::U>
  static PP_INLINE F join(const Entry& e, int64_t i) {
    const F weight = load<L>(e.weight, i);
    const U remainder = (L::load(static_cast<const uint16_t*>(e.master) + i) ^ 0x8000u) - 0x8000u;
    // A negative remainder left behind a weight that was set to zero would wrap round to NaN.
    return bit_cast<F>(bit_cast<U>(weight) + L::if_less(U{}, magnitude<L>(weight), remainder, U{}));
  }
  // Ties round away from zero: to even, the remainder could be +32768, which needs 17 bits.
  template <class L>
  static PP_INLINE void split(const Entry& e, int64_t i, typename L::F x) {
    const auto bits = roundable<L>(x);
    L::store(static_cast<uint16_t*>(e.weight) + i, (bits + 0x8000u) >> 16u);
    L::store(static_cast<uint16_t*>(e.master) + i, bits);
  }
};

template <class WeightType, class GradType>
struct Format {
  using Weight = WeightType;
  using Grad = GradType;
};

// Each gets kernels of its own. A tensor in any other format goes to torch.
using Formats = List<Format<Float32, Float32>, Format<Float16, Float16>, Format<Float16, Float32>,
                     Format<BFloat16, BFloat16>, Format<BFloat16, Float32>>;

}  // namespace
}  // namespace pp
