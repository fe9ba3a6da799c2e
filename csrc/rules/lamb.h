// LAMB (arXiv:1904.00962), as apex defines it.
#pragma once

#include "rules/adam.h"

namespace pp {
namespace {

// It needs two norms per tensor before it can move. The second stage computes the update
// again, which moves fewer bytes than keeping it would.
struct Lamb {
  static constexpr const char* name = "Lamb";
  static constexpr int stages = 2, coded_moments = 2;
  static constexpr bool logarithmic = false;

  struct Settings {
    double beta1, beta2, eps, weight_decay, decoupled, maximize, bias_correction, grad_averaging, adapts;
  };
  struct Coefficients {
    Moments moments;
    Decay decay;
    float beta1, lr;
    bool grad_averaging, adapts;
  };

  static PP_INLINE Coefficients prepare(const Settings& s, double lr, double step) {
    return {Moments::of(s, step), Decay::of(s.weight_decay, s.decoupled, s.maximize), float(s.beta1), float(lr),
            s.grad_averaging != 0.0, s.adapts != 0.0};
  }

  static PP_INLINE void learn(Coefficients& c, const Sums& norms, float&) {
    if (c.adapts && norms.squares > 0 && norms.update_squares > 0)
      c.lr *= float(sqrt(norms.squares / norms.update_squares));
  }

  template <int Stage, class V>
  static PP_INLINE void apply(const Coefficients& c, const V& v) {
    const auto weight = v.weight();
    auto first = v.state(Moments::exp_avg), second = v.state(Moments::exp_avg_sq);
    if constexpr (Stage == 0) {
      const auto g = c.decay.added_to(v.gradient(), weight);
      v.set_state(Moments::exp_avg, first = c.grad_averaging ? c.moments.next_first(first, g) : first * c.beta1 + g);
      v.set_state(Moments::exp_avg_sq, second = c.moments.next_second(second, g));
    }
    const auto update = c.moments.template direction<V>(first, second) + weight * c.decay.decoupled;
    if constexpr (Stage == 0)
      v.add_to_squares(weight), v.add_to_update_squares(update);
    else
      v.set_weight(weight - update * c.lr);
  }
};

}  // namespace
}  // namespace pp
