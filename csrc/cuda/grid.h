// Runs a kernel on a CUDA block. It is written against a Block, so that the tests can run it on the host.
//
//   block.index       which block this is
//   block.phase(f)    f(thread) on each of kThreads threads, then a barrier
#pragma once

#include "kernels.h"

namespace pp {
namespace {

template <class Kernel>
struct OnGrid {
  using Argument = Job;
  using Lanes = Plain<16 / Kernel::narrowest, true>;  // each access moves 16 bytes
  static constexpr bool sums = Kernel::sums;

  // Sums take a fixed tree and no atomics: the same input gives the same bits.
  template <class Block>
  static PP_INLINE void run(const Job& job, Block block, Sums* shared) {
    block.phase([&](int thread) {
      [[maybe_unused]] const Sums own = Kernel::template run<Lanes>(job, block.index, {thread, kThreads});
      if constexpr (sums) shared[thread] = own;
    });
    if constexpr (sums) {
      for (int half = kThreads / 2; half > 0; half /= 2)
        block.phase([&](int thread) {
          if (thread < half) shared[thread] = merge(shared[thread], shared[thread + half]);
        });
      block.phase([&](int thread) {
        if (thread == 0) *Kernel::out(job, block.index) = shared[0];
      });
    }
  }
};

// One block. A CUDA graph replays a copy from host memory that may be gone by then, but it keeps
// kernel arguments. So during a capture the table travels in parcels, as a short one always does.
template <>
struct OnGrid<Parcel> {
  using Argument = Parcel;
  static constexpr bool sums = false;

  template <class Block>
  static PP_INLINE void run(const Parcel& parcel, Block block, Sums*) {
    block.phase([&](int thread) {
      for (int64_t i = thread; i < parcel.count; i += kThreads) parcel.to[i] = parcel.words[i];
    });
  }
};

}  // namespace
}  // namespace pp
