// Lion (arXiv:2302.06675).
#pragma once

#include "rules/values.h"

namespace pp {
namespace {

struct Lion {
  static constexpr const char* name = "Lion";
  static constexpr int stages = 1, coded_moments = 1;
  static constexpr bool logarithmic = true;
  enum Slot { exp_avg };

  struct Settings {
    double beta1, beta2, weight_decay, decoupled, maximize;
  };
  struct Coefficients {
    Decay decay;
    float beta1, gain1, beta2, gain2, lr, shrink;
  };

  static PP_INLINE Coefficients prepare(const Settings& s, double lr, double) {
    return {Decay::of(s.weight_decay, s.decoupled, s.maximize), float(s.beta1), float(1.0 - s.beta1), float(s.beta2),
            float(1.0 - s.beta2), float(lr), Decay::shrink(s, lr)};
  }

  template <int Stage, class V>
  static PP_INLINE void apply(const Coefficients& c, const V& v) {
    const auto weight = v.weight(), moment = v.state(exp_avg);
    const auto g = c.decay.added_to(v.gradient(), weight);
    v.set_state(exp_avg, moment * c.beta2 + g * c.gain2);
    v.set_weight(weight * c.shrink - V::sign(moment * c.beta1 + g * c.gain1) * c.lr);
  }
};

}  // namespace
}  // namespace pp
