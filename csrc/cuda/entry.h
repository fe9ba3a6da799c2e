// What NVRTC compiles: this header, and a line PP_KERNEL(symbol, Kernel) for each kernel.
#pragma once

#include "cuda/grid.h"

namespace pp {
namespace {

struct Block {
  int64_t index;

  template <class Phase>
  PP_INLINE void phase(Phase work) const {
    work(int(threadIdx.x));
    __syncthreads();
  }
};

// How many blocks a multiprocessor should hold. Four leave a thread 64 registers, which is too few
// where it keeps sums, and on Volta.
constexpr int resident_blocks(bool sums) { return __CUDA_ARCH__ < 750 ? 2 : sums ? 3 : 4; }

}  // namespace
}  // namespace pp

using namespace pp;

#define PP_KERNEL(symbol, ...)                                                                       \
  extern "C" __global__ void __launch_bounds__(kThreads, resident_blocks(OnGrid<__VA_ARGS__>::sums)) \
      symbol(const __grid_constant__ OnGrid<__VA_ARGS__>::Argument argument) {                       \
    __shared__ Sums shared[kThreads];                                                                \
    OnGrid<__VA_ARGS__>::run(argument, Block{blockIdx.x}, shared);                                   \
  }
