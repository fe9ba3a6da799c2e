// What a translated kernel and the driver that runs it know of each other.
#pragma once
#include <stdint.h>

namespace simulated {

// Where one load or store instruction went last. Most go to the same allocation again.
struct Site {
  uint64_t launch, begin, end;
};

// One thread of a launch.
struct Thread {
  uint64_t launch, block, index;
  uint64_t argument, shared;  // their addresses
  int position;               // 0 at the start, then the number of the barrier that it has reached, or `finished`
};

constexpr int finished = -1;

struct Kernel {
  int (*resume)(const Thread& thread, uint64_t* registers);  // runs up to a barrier, and returns the new position
  uint64_t registers, argument_bytes, shared_bytes, most_threads;
};

// Throws unless the kernel may make this access.
void check_access(const Thread& thread, Site& site, uint64_t address, uint64_t bytes, bool writes);

}  // namespace simulated
