// Joins a half weight and its master into float32 values, or splits such values into the two.
#pragma once

#include "kernels.h"

namespace pp {
namespace {

// A block per chunk of the table's only entry, whose `grad` holds the float32 values.
template <class Weight, bool Joins>
struct Convert {
  static constexpr bool sums = false;
  static constexpr int narrowest = Weight::bytes;

  Entry e;  // a copy, which the loop's stores cannot alias

  template <class L>
  PP_INLINE void at(int64_t i, Running<L>& running) const {
    const GradTreatment none{};
    const Values<L, Format<Weight, Float32>> stored{e, none, i, running};
    if constexpr (Joins) return Float32::store<L>(e.grad, i, stored.weight());
    const auto value = Float32::load<L>(e.grad, i);
    // The value's own bits are mixed in, so that two different writes at the same point get different random bits.
    const auto draw = [&]() PP_INLINE_LAMBDA { return scramble(noise<L>(e.seed + uint32_t(i)) ^ bit_cast<typename L::U>(value)); };
    stored.set_weight(value, draw);
    // Without a master the other digits are gone, and whoever holds the values must see that.
    if (e.stochastic) Float32::store<L>(e.grad, i, stored.weight());
  }

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t block, Worker worker) {
    const Convert op{part_of<Format<Weight, Float32>>(job.entries[0], block * kChunk, kChunk)};
    return sweep_chunk<L>(op, 0, int32_t(op.e.size), op.e.aligned, worker);
  }
};

}  // namespace
}  // namespace pp
