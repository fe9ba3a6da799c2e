// The simulated machine as torch's `cuda` device: its allocator, streams, events and hooks.
#pragma once
#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <atomic>
#include <cstring>

#include "machine.h"

namespace simulated {

// Python sets this, as `torch.cuda.set_sync_debug_mode` does: 0 is silent, 1 warns and 2 raises.
extern "C" {
int64_t sync_debug_mode = 0;
}

const c10::Device device(c10::kCUDA, 0);
thread_local Stream current_stream = 0;
at::Generator& generator = *new at::Generator;  // the device's own, apart from the CPU's

// A wait that torch's sync debug mode reports. It does not report those for an event.
void synchronize(const Clock& clock) {
  TORCH_CHECK(!capturing, "operation not permitted when stream is capturing");
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
  wait_on_host(clock);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = simulated::allocate(bytes);
    return {address, address, release, device};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

Allocator& allocator = *new Allocator;
const c10::AllocatorRegisterer<c10::kCUDA> allocator_registration(&allocator);

// For Python. FSDP2 frees a tensor's memory so, and gets it back.
extern "C" void resize_storage(c10::StorageImpl* storage, uint64_t bytes) {
  const c10::DataPtr before = storage->set_data_ptr(allocator.allocate(bytes));
  std::copy_n(static_cast<char*>(before.get()), std::min(bytes, storage->nbytes()), static_cast<char*>(storage->mutable_data()));
  storage->set_nbytes(bytes);
}

// An event is a Clock. It counts as done only once the host has waited for it, which is the worst that a GPU may do.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(Stream id) { return c10::Stream(c10::Stream::UNSAFE, device, id); }
  static const Clock& clock(void* event) { return *static_cast<Clock*>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return device; }
  c10::Device exchangeDevice(c10::Device) const override { return device; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(record_all()); }

  c10::Stream getStream(c10::Device) const override { return stream(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return getNewStream(device, 0); }
  c10::Stream getNewStream(c10::Device, int) const override {
    static std::atomic<Stream> last = 0x7000'0000'0000;  // as large as a pointer, which a real stream is
    return stream(++last);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }
  bool queryStream(const c10::Stream& one) const override { return host_has_waited_for(simulated::record(one.id())); }
  void synchronizeStream(const c10::Stream& one) const override { synchronize(simulated::record(one.id())); }
  bool isStreamCapturing(const c10::Stream&) const override { return capturing; }

  void record(void** event, const c10::Stream& one, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new Clock(simulated::record(one.id()))), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void block(void* event, const c10::Stream& one) const override {
    if (event) wait_on_stream(one.id(), clock(event));
  }
  bool queryEvent(void* event) const override { return !event || host_has_waited_for(clock(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) wait_on_host(clock(event));
  }
};

const c10::impl::DeviceGuardImplRegistrar guard_registration(c10::kCUDA, new Guard);

}  // namespace simulated

namespace c10d {

struct NoTimer final : Timer {  // DDP insists on one for its device
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer);

}  // namespace c10d

namespace at {

struct CUDAHooks final : CUDAHooksInterface {  // torch looks it up by this name
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return simulated::device; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::allocator; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return simulated::generator; }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
