// The CPU driver, compiled once per instruction set with PP_DRIVER as its name.
#include "passes.h"

#if defined(__AVX2__) && defined(__F16C__)
#include "lanes_x86.h"
using Lanes = pp::Wide;
#else
using Lanes = pp::Plain<4>;
#endif

namespace pp {
namespace {

// A block is one thread's work, so no result depends on which thread took it.
struct CpuGrid {
  int threads;
  explicit CpuGrid(Driver::Place place) : threads(place.threads) {}

  template <class Task>
  void each(int64_t count, Task task) const {
    task(0, count);
  }

  template <class Task>
  void sum(int64_t blocks, Task task, Sums* out) const {
    const auto work = [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        const Sums sums = task.template run<Lanes>(block, Worker{0, 1});
        if (out) out[block] = sums;
      }
    };
    if (threads == 1 || blocks <= 4) return work(0, blocks);  // even a team of one costs more than a small tensor
    // Runs of neighbouring chunks suit the prefetcher; several per thread even out the load.
    const int64_t share = blocks / (16 * threads) + 1;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t begin = 0; begin < blocks; begin += share) work(begin, begin + share < blocks ? begin + share : blocks);
  }

  template <class Task>
  void run(int64_t blocks, Task task) const {
    sum(blocks, task, nullptr);
  }
};

}  // namespace

const Driver PP_DRIVER{measure<CpuGrid>, update<CpuGrid>, nullptr};

}  // namespace pp
