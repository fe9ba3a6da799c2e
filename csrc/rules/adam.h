// Adam and AdamW (arXiv:1412.6980 and 1711.05101), with AMSGrad.
#pragma once

#include "rules/values.h"

namespace pp {
namespace {

// Adam's two moments and their direction. Coefficients are worked out in double precision, as torch does.
struct Moments {
  enum Slot { exp_avg, exp_avg_sq, max_exp_avg_sq };
  float gain1, beta2, gain2, correction1, correction2, eps;

  template <class Settings>
  static PP_INLINE Moments of(const Settings& s, double step) {
    return {float(1.0 - s.beta1),
            float(s.beta2),
            float(1.0 - s.beta2),
            s.bias_correction ? float(1.0 / (1.0 - pow(s.beta1, step))) : 1.0f,
            s.bias_correction ? float(1.0 / sqrt(1.0 - pow(s.beta2, step))) : 1.0f,
            float(s.eps)};
  }
  template <class F>
  PP_INLINE F next_first(F first, F g) const {
    return first + (g - first) * gain1;
  }
  template <class F>
  PP_INLINE F next_second(F second, F g) const {
    return second * beta2 + g * gain2 * g;
  }
  template <class V, class F>
  PP_INLINE F direction(F first, F second) const {
    return first * correction1 / (V::sqrt(second) * correction2 + eps);
  }
};

struct Adam {
  static constexpr const char* name = "Adam";
  static constexpr int stages = 1, coded_moments = 2;
  static constexpr bool logarithmic = false;

  struct Settings {
    double beta1, beta2, eps, weight_decay, decoupled, maximize, bias_correction;
  };
  struct Coefficients {
    Moments moments;
    Decay decay;
    float lr, shrink;
  };

  static PP_INLINE Coefficients prepare(const Settings& s, double lr, double step) {
    return {Moments::of(s, step), Decay::of(s.weight_decay, s.decoupled, s.maximize), float(lr), Decay::shrink(s, lr)};
  }

  template <int Stage, class V>
  static PP_INLINE void apply(const Coefficients& c, const V& v) {
    const auto weight = v.weight();
    auto first = v.state(Moments::exp_avg), second = v.state(Moments::exp_avg_sq);
    const auto g = c.decay.added_to(v.gradient(), weight);
    v.set_state(Moments::exp_avg, first = c.moments.next_first(first, g));
    v.set_state(Moments::exp_avg_sq, second = c.moments.next_second(second, g));
    if (v.has_state(Moments::max_exp_avg_sq))
      v.set_state(Moments::max_exp_avg_sq, second = V::max(second, v.state(Moments::max_exp_avg_sq)));
    v.set_weight(weight * c.shrink - c.moments.template direction<V>(first, second) * c.lr);
  }
};

}  // namespace
}  // namespace pp
