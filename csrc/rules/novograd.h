// NovoGrad (arXiv:1905.11286), as apex defines it.
#pragma once

#include "rules/values.h"

namespace pp {
namespace {

// The first stage finds the norm of the tensor's gradient. The scalar state is the square of its running mean.
struct NovoGrad {
  static constexpr const char* name = "NovoGrad";
  static constexpr int stages = 2, coded_moments = 0;
  enum Slot { exp_avg };

  struct Settings {
    double beta1, beta2, eps, weight_decay, decoupled, maximize, bias_correction, grad_averaging, by_largest, init_zero;
  };
  struct Coefficients {
    Decay decay;
    float beta1, gain1, gain2, correction1, correction2, eps, lr;
    bool by_largest, divides_first;
    float before, after;  // factors of the gradient before it enters the moment, and of the moment
  };

  static PP_INLINE Coefficients prepare(const Settings& s, double lr, double step) {
    return {Decay::of(s.weight_decay, s.decoupled, s.maximize),
            float(s.beta1),
            float(s.grad_averaging ? 1.0 - s.beta1 : 1.0),
            float(step == 1.0 && !s.init_zero ? 1.0 : 1.0 - s.beta2),
            s.bias_correction ? float(1.0 / (1.0 - pow(s.beta1, step))) : 1.0f,
            s.bias_correction ? float(1.0 / sqrt(1.0 - pow(s.beta2, step))) : 1.0f,
            float(s.eps),
            float(lr),
            s.by_largest != 0.0,
            !s.decoupled};
  }

  static PP_INLINE void learn(Coefficients& c, const Sums& sums, float& square) {
    const float largest = sqrtf(square) * (1.0f - c.gain2) + float(sums.largest) * c.gain2;
    square = c.by_largest ? largest * largest : square * (1.0f - c.gain2) + float(sums.squares) * c.gain2;
    const float factor = 1.0f / (sqrtf(square) * c.correction2 + c.eps);
    c.before = c.divides_first ? factor : 1.0f;
    c.after = c.correction1 * (c.divides_first ? 1.0f : factor);
  }

  template <int Stage, class V>
  static PP_INLINE void apply(const Coefficients& c, const V& v) {
    const auto g = v.gradient(Stage == 1);
    if constexpr (Stage == 0) {
      v.add_to_squares(g), v.add_to_largest(g);
    } else {
      const auto weight = v.weight();
      const auto moment = v.state(exp_avg) * c.beta1 + c.decay.added_to(g * c.before, weight) * c.gain1;
      v.set_state(exp_avg, moment);
      v.set_weight(weight - (moment * c.after + weight * c.decay.decoupled) * c.lr);
    }
  }
};

}  // namespace
}  // namespace pp
