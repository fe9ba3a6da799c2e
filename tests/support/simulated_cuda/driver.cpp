// A stand-in for libcuda.so.1, which the real cuda-bindings load. Like a driver, it refuses calls that are out of order.
#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel.h"
#include "machine.h"

using namespace simulated;

// Python sets these. `translate` returns the kernel of that name in a module's PTX, or null.
extern "C" {
const Kernel* (*translate)(const char* ptx, const char* name) = nullptr;
int64_t refuses_images = 0;
}

namespace {

enum Status {
  ok = 0,
  invalid_value = 1,
  invalid_image = 200,
  invalid_context = 201,
  not_found = 500,
  launch_failed = 719,
  not_during_capture = 900,
};

struct Function {
  const std::string* ptx;
  std::string name;
  const Kernel* kernel = nullptr;  // translated at its first launch, since most are never launched
};

struct Launch {
  const Function* function;
  uint64_t blocks, threads;
  std::vector<char> argument;
};

int primary_context;
thread_local int contexts = 0;
thread_local Range argument_range, shared_range;
std::atomic<uint64_t> launches = 0;
std::vector<Launch> graph;

template <class T>
Range range_of(const std::vector<T>& values) {
  return {uint64_t(values.data()), uint64_t(values.data() + values.size())};
}

// Hands each thread that waits at a shuffle its partner's value. Returns those threads, in the order of their turns.
std::vector<Thread*> exchange(std::vector<Thread>& threads, const std::vector<Thread*>& stopped) {
  std::vector<Thread*> served;
  for (Thread* thread : stopped) {
    Shuffle& own = *thread->shuffle;
    if (!own.distance) continue;
    const Thread& partner = threads.at(thread->index ^ own.distance);
    const bool is_named = own.members >> thread->index % 32 & own.members >> partner.index % 32 & 1;
    if (partner.position != thread->position || partner.shuffle->members != own.members || !is_named)
      throw std::runtime_error("a thread shuffles with one that does not take part");
    own.received = partner.shuffle->offered;
    served.push_back(thread);
  }
  return served;
}

// Each thread in turn runs up to the next barrier or shuffle. Neighbouring blocks take them in opposite orders, so that
// a missing barrier shows.
void run_block(const Kernel& kernel, const Thread& common, uint64_t count, std::vector<uint64_t>& registers) {
  std::vector<Thread> threads(count, common);
  std::vector<Shuffle> shuffles(count);
  std::vector<Thread*> in_turn(count);
  for (uint64_t index = 0; index < count; ++index) {
    threads[index].index = index, threads[index].shuffle = &shuffles[index];
    in_turn[common.block % 2 ? index : count - 1 - index] = &threads[index];
  }
  while (threads[0].position != finished) {
    for (auto running = in_turn; !running.empty(); running = exchange(threads, running))
      for (Thread* thread : running) {
        thread->shuffle->distance = 0;
        thread->position = kernel.resume(*thread, &registers[thread->index * kernel.registers]);
      }
    for (const Thread& thread : threads)
      if (thread.position != threads[0].position) throw std::runtime_error("the threads of a block wait at different barriers");
  }
}

Status run(const Launch& launch, Stream stream) {
  static thread_local std::vector<uint64_t> registers;
  const Kernel& kernel = *launch.function->kernel;
  const uint64_t number = ++launches;
  std::vector<char> shared(kernel.shared_bytes);
  registers.resize(launch.threads * kernel.registers);
  argument_range = range_of(launch.argument), shared_range = range_of(shared);
  begin_work(stream, launch.function->name.c_str());
  try {
    for (uint64_t block = launch.blocks; block-- > 0;) {
      shared.assign(shared.size(), char(0xff));
      run_block(kernel, {number, block, 0, argument_range.begin, shared_range.begin, nullptr, 0}, launch.threads, registers);
    }
  } catch (const std::runtime_error& fault) {
    fprintf(stderr, "simulated device: in %s, %s\n", launch.function->name.c_str(), fault.what());
    return launch_failed;
  }
  return ok;
}

}  // namespace

void simulated::check_access(const Thread& thread, Site& site, uint64_t address, uint64_t bytes, bool writes) {
  if (address % bytes) throw std::runtime_error("an access is misaligned");
  const Range range = shared_range.holds(address, bytes)                ? shared_range
                      : argument_range.holds(address, bytes) && !writes ? argument_range
                                                                        : use(address, writes);
  if (!range.holds(address, bytes)) throw std::runtime_error("an access lies outside the device's allocations");
  site = {thread.launch, range.begin, range.end};
}

extern "C" {

// For Python. It keeps one graph, the latest.
void forget_graph() { graph.clear(); }
int replay_graph(Stream stream) {
  for (const Launch& launch : graph)
    if (const Status status = run(launch, stream)) return status;
  return ok;
}

// The driver's interface.
int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  return ok;
}
int cuInit(unsigned) { return ok; }
int cuGetExportTable(const void**, const void*) { return not_found; }  // NVRTC looks for the driver's cache
int cuDriverGetVersion(int* version) { return *version = 12000, ok; }
int cuDeviceGet(int* device, int index) { return *device = index, ok; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &primary_context, ok; }
int cuCtxGetCurrent(void** context) { return *context = contexts ? &primary_context : nullptr, ok; }
int cuCtxPushCurrent(void* context) { return context == &primary_context ? ++contexts, ok : invalid_context; }
int cuCtxPopCurrent(void** context) { return contexts ? --contexts, *context = &primary_context, ok : invalid_context; }

int cuModuleLoadData(const std::string** module, const char* image) {
  if (!contexts) return invalid_context;
  if (capturing) return not_during_capture;
  if (refuses_images || !strstr(image, ".target sm_")) return invalid_image;  // machine code cannot run here
  *module = new std::string(image);
  return ok;
}

int cuModuleGetFunction(Function** function, const std::string* module, const char* name) {
  if (!contexts) return invalid_context;
  if (module->find(std::string(".entry ") + name + "(") == std::string::npos) return not_found;
  *function = new Function{module, name};
  return ok;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Stream stream, const char** arguments,
                   void** extra) {
  if (!contexts) return invalid_context;
  if (!function->kernel) function->kernel = translate(function->ptx->c_str(), function->name.c_str());
  if (!function->kernel) return invalid_image;
  const Kernel& kernel = *function->kernel;
  const bool is_plain = blocks_y * blocks_z * threads_y * threads_z == 1 && !shared_bytes && !extra;
  if (!is_plain || blocks < 1 || blocks > INT32_MAX || threads > kernel.most_threads || kernel.argument_bytes > 4096)
    return invalid_value;
  const Launch launch{function, blocks, threads, {arguments[0], arguments[0] + kernel.argument_bytes}};
  if (!capturing) return run(launch, stream);
  graph.push_back(launch);
  return ok;
}
}
