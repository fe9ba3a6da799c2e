#include "machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>

namespace simulated {

int64_t allocated_bytes = 0, peak_bytes = 0, races = 0, capturing = 0;

namespace {

struct Work {
  Stream stream = 0;
  int64_t number = 0;
  const char* name = "";
};

struct Allocation {
  uint64_t bytes;
  bool belongs_to_graph;  // a replay will use it, whenever its tensor is freed
  Work last_write;
};

struct State {
  std::recursive_mutex mutex;
  std::map<uint64_t, Allocation> allocations;
  std::map<Stream, Clock> streams;
  Clock host;
  std::list<std::pair<Clock, std::function<void()>>> pending;
};

State& state = *new State;  // never destroyed, since tensors are still freed while the process ends
thread_local Work running;

// As torch's allocator counts.
uint64_t rounded(uint64_t bytes) { return (bytes + 511) / 512 * 512; }

void advance(Clock& clock, const Clock& other) {
  for (const auto& [stream, done] : other) clock[stream] = std::max(clock[stream], done);
}

}  // namespace

void* allocate(uint64_t bytes) {
  if (!bytes) return nullptr;
  void* address = memset(aligned_alloc(512, rounded(bytes)), 0xff, bytes);
  std::lock_guard lock(state.mutex);
  state.allocations[uint64_t(address)] = {bytes, capturing != 0, {}};
  allocated_bytes += rounded(bytes);
  peak_bytes = std::max(peak_bytes, allocated_bytes);
  return address;
}

void release(void* address) {
  if (!address) return;
  std::lock_guard lock(state.mutex);
  const Allocation& allocation = state.allocations.at(uint64_t(address));
  allocated_bytes -= rounded(allocation.bytes);
  if (allocation.belongs_to_graph) return;
  state.allocations.erase(uint64_t(address));
  free(address);
}

void begin_work(Stream stream, const char* name) {
  std::lock_guard lock(state.mutex);
  advance(state.streams[stream], state.host);
  running = {stream, ++state.streams[stream][stream], name};
}

Range use(uint64_t address, bool writes) {
  std::lock_guard lock(state.mutex);
  const auto next = state.allocations.upper_bound(address);
  if (next == state.allocations.begin()) return {};
  auto& [begin, allocation] = *std::prev(next);
  if (address >= begin + allocation.bytes) return {};
  if (const Work& last = allocation.last_write; state.streams[running.stream][last.stream] < last.number) {
    ++races;
    fprintf(stderr, "simulated device: %s on stream %ld does not wait for %s on stream %ld\n", running.name,
            running.stream, last.name, last.stream);
  }
  if (writes) allocation.last_write = running;
  return {begin, begin + allocation.bytes};
}

Clock record(Stream stream) {
  std::lock_guard lock(state.mutex);
  return state.streams[stream];
}

Clock record_all() {
  std::lock_guard lock(state.mutex);
  Clock all;
  for (const auto& [stream, clock] : state.streams) advance(all, clock);
  return all;
}

void wait_on_stream(Stream stream, const Clock& clock) {
  std::lock_guard lock(state.mutex);
  advance(state.streams[stream], clock);
}

bool host_has_waited_for(const Clock& clock) {
  std::lock_guard lock(state.mutex);
  return std::ranges::all_of(clock, [](const auto& entry) { return state.host[entry.first] >= entry.second; });
}

void wait_on_host(const Clock& clock) {
  decltype(state.pending) due;  // they hold tensors, which must not be freed under the lock
  std::lock_guard lock(state.mutex);
  advance(state.host, clock);
  for (auto next = state.pending.begin(); next != state.pending.end();)
    if (const auto one = next++; host_has_waited_for(one->first)) due.splice(due.end(), state.pending, one);
  for (const auto& [_, action] : due) action();
}

void when_host_has_waited_for(const Clock& clock, std::function<void()> action) {
  std::lock_guard lock(state.mutex);
  state.pending.emplace_back(clock, std::move(action));
}

}  // namespace simulated
