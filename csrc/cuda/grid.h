// Runs a kernel on a CUDA block. It is written against a Block, so that the tests can run it on the host.
//
//   block.index       which block this is
//   block.phase(f)    f(thread) on each of kThreads threads, then a barrier
#pragma once

#include "activations.h"
#include "coded_update.h"
#include "convert.h"

namespace pp {
namespace {

// A fixed tree and no atomics: the same input gives the same bits.
template <class Block>
PP_INLINE void add_up(Block block, Sums* sums, Sums* out) {
  for (int half = kThreads / 2; half > 0; half /= 2)
    block.phase([&](int thread) {
      if (thread < half) sums[thread] = merge(sums[thread], sums[thread + half]);
    });
  block.phase([&](int thread) {
    if (thread == 0) *out = sums[0];
  });
}

template <class Kernel>
using GridLanes = Plain<16 / Kernel::narrowest, true>;  // each access moves 16 bytes

// How many blocks a multiprocessor should hold. Four leave a thread 64 registers, which are too few for some.
template <class Kernel>
constexpr int kResident = Kernel::sums ? 3 : 4;
template <class Format>
constexpr int kResident<Update<Adagrad, 0, Format>> = 3;
template <class Type>
constexpr int kResident<Coding<Decode, Type>> = 3;

template <class Kernel>
struct OnGrid {
  using Argument = Job;
  struct Shared {
    Sums sums[kThreads];
  };
  static constexpr int resident_blocks = kResident<Kernel>;

  template <class Block>
  static PP_INLINE void run(const Job& job, Block block, Shared& shared) {
    block.phase([&](int thread) {
      [[maybe_unused]] const Sums own = Kernel::template run<GridLanes<Kernel>>(job, block.index, {thread, kThreads});
      if constexpr (Kernel::sums) shared.sums[thread] = own;
    });
    if constexpr (Kernel::sums) add_up(block, shared.sums, Kernel::out(job, block.index));
  }
};

template <class Block>
struct Team {
  Block block;

  template <class Phase>
  PP_INLINE void phase(Phase work) const {
    block.phase([&](int thread) { work(Worker{thread, kThreads}); });
  }
};

template <class Rule, int Stage, class Format>
struct OnGrid<CodedUpdate<Rule, Stage, Format>> {
  using Kernel = CodedUpdate<Rule, Stage, Format>;
  using Argument = Job;
  struct Shared {
    typename Kernel::template Tile<2048> tile;
    Sums sums[Kernel::sums ? kThreads : 1];
  };
  static constexpr int resident_blocks = kResident<Kernel>;

  template <class Block>
  static PP_INLINE void run(const Job& job, Block block, Shared& shared) {
    if constexpr (Kernel::sums) block.phase([&](int thread) { shared.sums[thread] = {}; });
    Kernel::template run<GridLanes<Kernel>>(job, block.index, Team<Block>{block}, shared.tile, shared.sums);
    if constexpr (Kernel::sums) add_up(block, shared.sums, Kernel::out(job, block.index));
  }
};

// One block. A CUDA graph replays a copy from host memory that may be gone by then, but it keeps
// kernel arguments. So during a capture the table travels in parcels, as a short one always does.
template <>
struct OnGrid<Parcel> {
  using Argument = Parcel;
  struct Shared {};
  static constexpr int resident_blocks = 4;

  template <class Block>
  static PP_INLINE void run(const Parcel& parcel, Block block, Shared&) {
    block.phase([&](int thread) {
      for (int64_t i = thread; i < parcel.count; i += kThreads) parcel.to[i] = parcel.words[i];
    });
  }
};

}  // namespace
}  // namespace pp
