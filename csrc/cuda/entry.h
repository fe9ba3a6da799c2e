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

// How many blocks a multiprocessor should hold. On Volta a thread needs more registers.
constexpr int resident(int blocks) { return __CUDA_ARCH__ < 750 ? 2 : blocks; }

}  // namespace
}  // namespace pp

using namespace pp;

#define PP_KERNEL(symbol, ...)                                                                           \
  extern "C" __global__ void __launch_bounds__(kThreads, resident(OnGrid<__VA_ARGS__>::resident_blocks)) \
      symbol(const __grid_constant__ OnGrid<__VA_ARGS__>::Argument argument) {                           \
    __shared__ OnGrid<__VA_ARGS__>::Shared shared;                                                       \
    OnGrid<__VA_ARGS__>::run(argument, Block{blockIdx.x}, shared);                                       \
  }
