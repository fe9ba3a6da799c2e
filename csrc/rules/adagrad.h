// Adagrad (Duchi et al., JMLR 2011), as torch defines it.
#pragma once

#include "rules/values.h"

namespace pp {
namespace {

struct Adagrad {
  static constexpr const char* name = "Adagrad";
  static constexpr int stages = 1, coded_moments = 0;
  enum Slot { sum };

  struct Settings {
    double lr_decay, eps, weight_decay, decoupled, maximize;
  };
  struct Coefficients {
    Decay decay;
    float eps, lr, shrink;
  };

  static PP_INLINE Coefficients prepare(const Settings& s, double lr, double step) {
    return {Decay::of(s.weight_decay, s.decoupled, s.maximize), float(s.eps), float(lr / (1.0 + (step - 1.0) * s.lr_decay)),
            Decay::shrink(s, lr)};
  }

  template <int Stage, class V>
  static PP_INLINE void apply(const Coefficients& c, const V& v) {
    const auto weight = v.weight();
    const auto g = c.decay.added_to(v.gradient(), weight), squares = v.state(sum) + g * g;
    v.set_state(sum, squares);
    v.set_weight(weight * c.shrink - g / (V::sqrt(squares) + c.eps) * c.lr);
  }
};

}  // namespace
}  // namespace pp
