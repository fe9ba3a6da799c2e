// Each update rule, once. `at<L>(i, sums)` treats the L::width values that start at index i.
#pragma once

#include <float.h>

#include "formats.h"

namespace pp {
namespace {

template <class L>
struct Running {
  typename L::F squares{}, update_squares{};
  typename L::U largest{};
};

// Adam's bias corrections. Neighbouring tensors mostly share them, and pow is slow beside a small tensor.
struct Corrections {
  double beta1 = -1, beta2 = -1, step = -1;
  float first = 1, second = 1;

  PP_INLINE void move_to(const Hyper& h, double now) {
    if (h.beta1 == beta1 && h.beta2 == beta2 && now == step) return;
    beta1 = h.beta1, beta2 = h.beta2, step = now;
    first = float(1.0 / (1.0 - pow(beta1, step)));
    second = float(1.0 / sqrt(1.0 - pow(beta2, step)));
  }
};

// Counts the step and works out its coefficients, in double precision as torch does.
PP_INLINE void prepare(Entry& e, Rule rule, const Control& control, Corrections& corrections) {
  const Hyper& h = e.hyper;
  Coefficients& c = e.c;
  const double unscale = control.unscale / (control.grad_scale ? *control.grad_scale : 1.0f);
  c.skip = (control.found_inf && *control.found_inf != 0.0f) ||
           (control.measured && !(control.measured->largest * unscale <= FLT_MAX));
  if (c.skip) return;

  c.unscale = float(unscale);
  c.clip = 1.0f;
  if (control.max_norm > 0)
    c.clip = float(fmin(1.0, control.max_norm / (sqrt(control.measured->squares) * unscale + 1e-6)));
  c.max_value = control.max_value;
  c.write_grads = control.write_grads && (c.unscale != 1.0f || c.clip != 1.0f || c.max_value > 0.0f);
  c.sign = h.maximize ? -1.0f : 1.0f;

  const double lr = h.lr_on_device ? *h.lr_on_device : h.lr;
  c.lr = float(lr);
  c.l2 = h.decoupled ? 0.0f : float(h.weight_decay);
  const double decay = h.decoupled ? h.weight_decay : 0.0;
  c.decay = float(rule == Rule::lamb ? decay : 1.0 - lr * decay);
  c.eps = float(h.eps);
  c.beta1 = float(h.beta1);
  c.beta2 = float(h.beta2);
  c.gain1 = float(h.grad_averaging ? 1.0 - h.beta1 : 1.0);
  c.gain2 = float(1.0 - h.beta2);
  c.correction1 = c.correction2 = 1.0f;
  if (!e.step) return;
  const double step = *e.step += 1.0f;
  if (!h.bias_correction) return;
  corrections.move_to(h, step);
  c.correction1 = corrections.first;
  c.correction2 = corrections.second;
}

// Pass one. It can multiply the gradient in place first; `weight` only guards the squares.
struct Measure {
  void* grad;
  Dtype type;
  float factor, weight;

  // The order of a sum follows from this, so it must not depend on what else the entry holds.
  PP_INLINE bool aligned() const { return reinterpret_cast<uintptr_t>(grad) % 16 == 0; }

  template <class L>
  PP_INLINE void at(int64_t i, Running<L>& sums) const {
    L::foresee(grad, i * (type == Dtype::f32 ? 4 : 2) + 2048);  // a lone stream moves fast, so look further ahead
    auto g = Formats<L>::load(grad, type, i);
    if (factor != 1.0f) Formats<L>::store(grad, type, i, g = g * factor);
    // As integers, magnitudes keep their order and NaN sorts above infinity.
    const auto magnitude = Formats<L>::magnitude(g);
    sums.largest = L::if_less(sums.largest, magnitude, magnitude, sums.largest);
    g = g * weight;
    sums.squares = sums.squares + g * g;
  }
};

struct Update {
  Entry e;

  PP_INLINE bool aligned() const { return e.aligned; }

  // Unscaled, clipped, and with L2 decay added.
  template <class L, class F = typename L::F>
  PP_INLINE F gradient(int64_t i, F weight) const {
    F g = Formats<L>::load(e.grad, e.grad_type, i) * e.c.unscale * e.c.clip;
    if (e.c.max_value > 0.0f) {
      const F high = F{} + e.c.max_value, low = F{} - e.c.max_value;
      g = L::if_less(high, g, high, L::if_less(g, low, low, g));
    }
    if (e.c.write_grads) Formats<L>::store(e.grad, e.grad_type, i, g);
    g = g * e.c.sign;
    return e.c.l2 != 0.0f ? g + weight * e.c.l2 : g;
  }

  template <class L, class F = typename L::F>
  PP_INLINE F direction(F first, F second) const {
    return first * e.c.correction1 / (L::sqrt(second) * e.c.correction2 + e.c.eps);
  }

  // Moves Adam's two moments on and returns its direction.
  template <class L, class F = typename L::F>
  PP_INLINE F advance(int64_t i, F weight) const {
    F first = L::load(e.first + i), second = L::load(e.second + i);
    const F g = gradient<L>(i, weight);
    first = e.hyper.grad_averaging ? first + (g - first) * e.c.gain1 : first * e.c.beta1 + g;
    second = second * e.c.beta2 + g * e.c.gain2 * g;
    L::store(e.first + i, first);
    L::store(e.second + i, second);
    if (e.peak) {
      const F peak = L::load(e.peak + i);
      L::store(e.peak + i, second = L::if_less(second, peak, peak, second));
    }
    return direction<L>(first, second);
  }
};

struct Adam : Update {
  template <class L>
  PP_INLINE void at(int64_t i, Running<L>&) const {
    const auto weight = Formats<L>::load_weight(e, i);
    Formats<L>::store_weight(e, i, weight * e.c.decay - advance<L>(i, weight) * e.c.lr);
  }
};

struct Sgd : Update {
  template <class L>
  PP_INLINE void at(int64_t i, Running<L>&) const {
    const auto weight = Formats<L>::load_weight(e, i);
    auto g = gradient<L>(i, weight);
    if (e.first) {
      const auto momentum = L::load(e.first + i) * e.c.beta1 + g * e.c.gain2;
      L::store(e.first + i, momentum);
      g = e.hyper.nesterov ? g + momentum * e.c.beta1 : momentum;
    }
    Formats<L>::store_weight(e, i, weight * e.c.decay - g * e.c.lr);
  }
};

// LAMB needs two norms per tensor before it can move. Its update is computed again
// afterwards, which moves fewer bytes than keeping it would.
struct LambMoments : Update {
  template <class L>
  PP_INLINE void at(int64_t i, Running<L>& sums) const {
    const auto weight = Formats<L>::load_weight(e, i);
    const auto update = advance<L>(i, weight) + weight * e.c.decay;
    sums.squares = sums.squares + weight * weight;
    sums.update_squares = sums.update_squares + update * update;
  }
};

struct LambMove : Update {
  PP_INLINE void trust(const Sums& norms) {
    const bool adapts = e.hyper.always_adapt || e.hyper.weight_decay != 0.0;
    if (adapts && norms.squares > 0 && norms.update_squares > 0)
      e.c.lr *= float(sqrt(norms.squares / norms.update_squares));
  }

  template <class L>
  PP_INLINE void at(int64_t i, Running<L>&) const {
    const auto weight = Formats<L>::load_weight(e, i);
    const auto update = direction<L>(L::load(e.first + i), L::load(e.second + i)) + weight * e.c.decay;
    Formats<L>::store_weight(e, i, weight - update * e.c.lr);
  }
};

}  // namespace
}  // namespace pp
