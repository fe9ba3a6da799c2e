// The simulated hardware: memory and streams. It knows nothing of torch.
//
// All work runs at once, in the thread that asks for it. What a GPU might have done later is kept in vector clocks
// instead, which tell whether anything orders two pieces of work.
#pragma once
#include <cstdint>
#include <functional>
#include <map>

namespace simulated {

using Stream = int64_t;                   // 0 is the default stream
using Clock = std::map<Stream, int64_t>;  // how much of each stream's work is certain to be done

struct Range {
  uint64_t begin = 0, end = 0;
  bool holds(uint64_t address, uint64_t bytes) const { return begin <= address && address + bytes <= end; }
};

void* allocate(uint64_t bytes);  // filled with 0xff, which is NaN in every float format
void release(void* address);

// Start the next operator or kernel on a stream. It then calls `use` for the memory that it touches.
void begin_work(Stream stream, const char* name);
// The allocation around an address, or an empty range. A use that nothing orders after the last write is a race.
Range use(uint64_t address, bool writes);

Clock record(Stream stream);
Clock record_all();
void wait_on_stream(Stream stream, const Clock& clock);
void wait_on_host(const Clock& clock);
bool host_has_waited_for(const Clock& clock);
void when_host_has_waited_for(const Clock& clock, std::function<void()> action);

// Python reads and sets these.
extern "C" {
extern int64_t allocated_bytes, peak_bytes, races;
extern int64_t capturing;  // a CUDA graph
}

}  // namespace simulated
