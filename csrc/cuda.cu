// The CUDA runtime behind cuda_grid.h.
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda_grid.h"

namespace pp {
namespace {

void check(cudaError_t code) {
  if (code != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error in precision-plugin: ") + cudaGetErrorString(code));
}

struct Block {
  int64_t index;

  template <class Phase>
  PP_INLINE void phase(Phase work) const {
    work(int(threadIdx.x));
    __syncthreads();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(kThreads, 2) launched(const __grid_constant__ Kernel kernel) {
  __shared__ Sums shared[kThreads];
  kernel(Block{blockIdx.x}, shared);
}

struct Runtime {
  cudaStream_t stream;

  // The caller has made this torch's current device too, and puts the old one back.
  explicit Runtime(Driver::Place place) : stream(static_cast<cudaStream_t>(place.stream)) {
    check(cudaSetDevice(place.device));
  }

  template <class Kernel>
  void launch(int64_t blocks, const Kernel& kernel) const {
    launched<<<unsigned(blocks), kThreads, 0, stream>>>(kernel);
    check(cudaGetLastError());
  }
};

}  // namespace

const Driver cuda = cuda_driver<Runtime>();

}  // namespace pp
