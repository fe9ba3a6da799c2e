// SGD with momentum, as torch defines it.
#pragma once

#include "rules/values.h"

namespace pp {
namespace {

struct Sgd {
  static constexpr const char* name = "Sgd";
  static constexpr int stages = 1, coded_moments = 1;
  static constexpr bool logarithmic = false;
  enum Slot { momentum_buffer };

  struct Settings {
    double momentum, dampening, weight_decay, decoupled, maximize, nesterov;
  };
  struct Coefficients {
    Decay decay;
    float momentum, gain, lr, shrink;
    bool nesterov;
  };

  static PP_INLINE Coefficients prepare(const Settings& s, double lr, double) {
    return {Decay::of(s.weight_decay, s.decoupled, s.maximize), float(s.momentum), float(1.0 - s.dampening), float(lr),
            Decay::shrink(s, lr), s.nesterov != 0.0};
  }

  template <int Stage, class V>
  static PP_INLINE void apply(const Coefficients& c, const V& v) {
    const auto weight = v.weight();
    auto g = c.decay.added_to(v.gradient(), weight);
    if (v.has_state(momentum_buffer)) {
      const auto buffer = v.state(momentum_buffer) * c.momentum + g * c.gain;
      v.set_state(momentum_buffer, buffer);
      g = c.nesterov ? g + buffer * c.momentum : buffer;
    }
    v.set_weight(weight * c.shrink - g * c.lr);
  }
};

}  // namespace
}  // namespace pp
