// A stand-in for libcuda.so.1, which the real cuda-bindings load. It takes what NVRTC compiled, but runs the same
// kernels compiled for the host, one thread after another. Like a driver, it refuses calls that are out of order.
#include <dlfcn.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "cuda/grid.h"

using namespace pp;

namespace {

enum Status { ok = 0, invalid_value = 1, invalid_image = 200, invalid_context = 201, not_found = 500, in_capture = 900 };

struct Block {
  int64_t index;

  // Neighbouring blocks take their threads in opposite orders, so a missing barrier shows.
  template <class Phase>
  void phase(Phase work) const {
    for (int k = 0; k < kThreads; ++k) work(index % 2 ? k : kThreads - 1 - k);
  }
};

using Work = std::function<void()>;
using Kernel = Work (*)(int64_t blocks, const void* argument);

// The argument is copied at the launch, and the work may be done later.
template <class Grid>
Work bind(int64_t blocks, const void* given) {
  static_assert(sizeof(typename Grid::Argument) <= 4096, "too large for a kernel's arguments");
  return [blocks, argument = *static_cast<const typename Grid::Argument*>(given)] {
    for (int64_t index = blocks - 1; index >= 0; --index) {
      typename Grid::Shared shared;
      memset(&shared, 0xff, sizeof shared);  // NaN, which is as good as uninitialised
      Grid::run(argument, Block{index}, shared);
    }
  };
}

int primary_context;
thread_local int pushed = 0;
std::vector<Work> graph;

void* own_symbol(const char* name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name);
}

}  // namespace

#define PP_KERNEL(symbol, ...) extern "C" const Kernel symbol = bind<OnGrid<__VA_ARGS__>>;
#include "instances.h"

extern "C" {

// For the tests to read and set.
int launches = 0, capturing = 0, refuses_images = 0;
void* last_stream = nullptr;
int contexts_pushed() { return pushed; }
void replay() {
  for (const Work& work : graph) work();
}
void forget_graph() { graph.clear(); }

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  *function = own_symbol(name);
  return ok;
}
int cuInit(unsigned) { return ok; }
int cuGetExportTable(const void**, const void*) { return not_found; }  // NVRTC looks for the driver's cache
int cuDriverGetVersion(int* version) { return *version = 12000, ok; }
int cuDeviceGet(int* device, int index) { return *device = index, ok; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &primary_context, ok; }
int cuCtxPushCurrent(void* context) { return context == &primary_context ? ++pushed, ok : invalid_context; }
int cuCtxPopCurrent(void** context) { return pushed ? --pushed, *context = &primary_context, ok : invalid_context; }

int cuModuleLoadData(void** module, const char* image) {
  if (!pushed) return invalid_context;
  if (capturing) return in_capture;
  const bool is_elf = !memcmp(image, "\177ELF", 4);
  if (refuses_images || !(is_elf || strstr(image, ".target sm_"))) return invalid_image;
  uint64_t size = strlen(image);
  if (is_elf) memcpy(&size, image + 0x28, sizeof size);  // where the section headers start, after all names
  *module = new std::string(image, size);
  return ok;
}

int cuModuleGetFunction(void** function, const std::string* module, const char* name) {
  if (!pushed) return invalid_context;
  *function = own_symbol(name);
  return *function && module->find(name) != std::string::npos ? ok : not_found;
}

int cuLaunchKernel(const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                   unsigned threads_z, unsigned shared, void* stream, void** arguments, void** extra) {
  if (!pushed) return invalid_context;
  if (x < 1 || x > INT32_MAX || y * z * threads_y * threads_z != 1 || threads_x != kThreads || shared || extra)
    return invalid_value;
  ++launches, last_stream = stream;
  const Work work = (*kernel)(x, arguments[0]);
  capturing ? graph.push_back(work) : work();
  return ok;
}
}
