// Runs the kernels on the CPU. It is compiled once per instruction set, with PP_DRIVER as its name.
#include "catalog.h"

#if defined(__AVX2__) && defined(__F16C__)
#include "cpu/lanes_x86.h"
using Lanes = pp::Wide;
#else
using Lanes = pp::Plain<4>;
#endif

namespace pp {
namespace {

struct Alone {
  template <class Phase>
  PP_INLINE void phase(Phase work) const {
    work(Worker{0, 1});
  }
};

template <class Kernel>
PP_INLINE Sums run_block(Kernel*, const Job& job, int64_t block) {
  return Kernel::template run<Lanes>(job, block, Worker{0, 1});
}

template <class Rule, int Stage, class Format>
PP_INLINE Sums run_block(CodedUpdate<Rule, Stage, Format>*, const Job& job, int64_t block) {
  using Kernel = CodedUpdate<Rule, Stage, Format>;
  typename Kernel::template Tile<256> tile;  // short, so that loads and arithmetic overlap
  Sums sums{};
  Kernel::template run<Lanes>(job, block, Alone{}, tile, &sums);
  return sums;
}

// A block is one thread's work, so no result depends on which thread took it.
template <class Kernel>
void run_blocks(const Job& job, int64_t begin, int64_t end) {
  for (int64_t block = begin; block < end; ++block) {
    [[maybe_unused]] const Sums sums = run_block(static_cast<Kernel*>(nullptr), job, block);
    if constexpr (Kernel::sums) *Kernel::out(job, block) = sums;
  }
}

}  // namespace

void PP_DRIVER(KernelId id, int64_t blocks, const Job& job, int threads) {
  void (*run)(const Job&, int64_t, int64_t) = nullptr;
  with_kernel(id, [&](auto kernel) { run = run_blocks<decltype(kernel)>; });
  if (threads == 1 || blocks <= 2) return run(job, 0, blocks);  // even a team of one costs more than a small tensor
  // Runs of neighbouring chunks suit the prefetcher; several per thread even out the load.
  const int64_t share = blocks / (16 * threads) + 1;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t begin = 0; begin < blocks; begin += share) run(job, begin, begin + share < blocks ? begin + share : blocks);
}

}  // namespace pp
