// What a rule sees: L::width neighbouring values of one tensor, all in float32.
//
// A rule is a struct with
//   name, stages                  each stage but the last leaves sums, which `learn(c, sums, scalar)` turns into
//                                 the next one's coefficients. It may update the tensor's scalar state
//   coded_moments                 how many of its moments can be kept in 8 bits: none, the first, or the first two
//   logarithmic                   if any can: whether a lone moment counts by its sign alone
//   Settings                      doubles, in the order of its settings in _kernels/rules/
//   Coefficients                  what `prepare(settings, lr, step)` derives, once per tensor and step
//   apply<Stage>(c, values)       its formula
#pragma once

#include "formats.h"
#include "noise.h"

namespace pp {
namespace {

// The part of a step that is the same under every rule.
struct GradTreatment {
  bool skip, write;
  float unscale, clip, max_value;
};

template <class L>
struct Running {
  typename L::F squares{}, update_squares{};
  typename L::U largest{};
};

template <class L, class Format>
struct Values {
  using F = typename L::F;
  using Weight = typename Format::Weight;

  const Entry& e;
  const GradTreatment& treatment;
  int64_t i;
  Running<L>& sums;

  static PP_INLINE F sqrt(F x) { return L::sqrt(x); }
  static PP_INLINE F max(F a, F b) { return L::larger(a, b); }
  static PP_INLINE F sign(F x) { return L::if_less(F{}, x, F{} + 1.0f, L::if_less(x, F{}, F{} - 1.0f, x)); }

  // Unscaled and clipped. A rule that will read it again in a later stage must say so.
  PP_INLINE F gradient(bool last_time = true) const {
    F g = Format::Grad::template load<L>(e.grad, i) * treatment.unscale * treatment.clip;
    if (treatment.max_value > 0.0f) {
      const F high = F{} + treatment.max_value, low = F{} - treatment.max_value;
      g = L::if_less(high, g, high, max(g, low));
    }
    if (treatment.write && last_time) Format::Grad::template store<L>(e.grad, i, g);
    return g;
  }

  PP_INLINE F weight() const {
    if constexpr (Weight::dtype != Dtype::f32)
      if (e.master) return Weight::template join<L>(e, i);
    return Weight::template load<L>(e.weight, i);
  }
  PP_INLINE void set_weight(F x) const {
    set_weight(x, [&]() PP_INLINE_LAMBDA { return noise<L>(e.seed + uint32_t(i)); });
  }
  template <class Draw>
  PP_INLINE void set_weight(F x, Draw bits) const {
    if constexpr (Weight::dtype != Dtype::f32)
      if (e.master) return Weight::template split<L>(e, i, x);
    if constexpr (Weight::dtype == Dtype::bf16)
      if (e.stochastic) return Weight::template store_at_random<L>(e.weight, i, x, bits());
    Weight::template store<L>(e.weight, i, x);
  }

  PP_INLINE bool has_state(int slot) const { return e.state[slot]; }
  PP_INLINE F state(int slot) const { return L::load(e.state[slot] + i); }
  PP_INLINE void set_state(int slot, F x) const { L::store(e.state[slot] + i, x); }

  PP_INLINE void add_to_squares(F x) const { sums.squares = sums.squares + x * x; }
  PP_INLINE void add_to_update_squares(F x) const { sums.update_squares = sums.update_squares + x * x; }
  PP_INLINE void add_to_largest(F x) const { sums.largest = L::larger(sums.largest, magnitude<L>(x)); }
};

// Weight decay in its two forms, and the sign that `maximize` gives the gradient.
struct Decay {
  float sign, l2, decoupled;

  static PP_INLINE Decay of(double weight_decay, double is_decoupled, double maximize) {
    return {maximize ? -1.0f : 1.0f, float(is_decoupled ? 0.0 : weight_decay), float(is_decoupled ? weight_decay : 0.0)};
  }
  // What decoupled decay multiplies the weight by.
  template <class Settings>
  static PP_INLINE float shrink(const Settings& s, double lr) {
    return float(s.decoupled ? 1.0 - lr * s.weight_decay : 1.0);
  }
  template <class F>
  PP_INLINE F added_to(F gradient, F weight) const {
    gradient = gradient * sign;
    return l2 != 0.0f ? gradient + weight * l2 : gradient;
  }
};

}  // namespace
}  // namespace pp
