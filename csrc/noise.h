// Random bits from a counter, so that threads, devices, ranks and a resumed run all draw the same.
// _kernels/noise.py is the same in torch operations.
#pragma once

#include "lanes.h"

namespace pp {
namespace {

// A permutation of the 32-bit numbers, with the constants of Wellons's lowbias32 (public domain).
template <class U>
PP_INLINE U scramble(U x) {
  x = (x ^ x >> 16u) * 0x7feb352du;
  x = (x ^ x >> 15u) * 0x846ca68bu;
  return x ^ x >> 16u;
}

// The counter of a tensor's first value in one step.
PP_INLINE uint32_t first_counter(uint32_t seed, float step) { return scramble(scramble(seed) + bit_cast<uint32_t>(step)); }

// A weight takes the low 16 bits, a first moment the low 8, and a second moment the high 20.
template <class L>
PP_INLINE typename L::U noise(uint32_t counter) {
  typename L::U lanes{};
  for (int k = 0; k < L::width; ++k) lanes[k] = k;
  return scramble(lanes + counter);
}

}  // namespace
}  // namespace pp
