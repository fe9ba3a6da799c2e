// Runs the CUDA kernels on the host, one thread after another, in place of csrc/cuda.cu.
#include <cmath>
#include <stdexcept>
#include <vector>

#include "cuda_grid.h"

namespace pp {
namespace {

struct Block {
  int64_t index;

  // Neighbouring blocks take their threads in opposite orders, so a missing barrier shows.
  template <class Phase>
  void phase(Phase work) const {
    for (int k = 0; k < kThreads; ++k) work(index % 2 ? k : kThreads - 1 - k);
  }
};

struct Runtime {
  explicit Runtime(Driver::Place) {}

  template <class Kernel>
  void launch(int64_t blocks, const Kernel& kernel) const {
    static_assert(sizeof(Kernel) <= 4096, "too large for a kernel's arguments");
    if (blocks < 1 || blocks > INT32_MAX) throw std::runtime_error("invalid configuration argument");
    for (int64_t index = blocks - 1; index >= 0; --index) {
      std::vector<Sums> shared(kThreads, Sums{NAN, INFINITY, NAN});  // as good as uninitialised
      kernel(Block{index}, shared.data());
    }
  }
};

}  // namespace

const Driver cuda = cuda_driver<Runtime>();

}  // namespace pp
