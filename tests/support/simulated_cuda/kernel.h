// What a translated kernel and the driver that runs it know of each other.
#pragma once
#include <stdint.h>

namespace simulated {

// Where one load or store instruction went last. Most go to the same allocation again.
struct Site {
  uint64_t launch, begin, end;
};

// A butterfly shuffle: a thread offers a value, and gets the one of the thread whose index differs by `distance` (xor).
struct Shuffle {
  uint32_t offered, distance, members, received;  // the distance is 0 unless the thread waits at a shuffle
};

// One thread of a launch.
struct Thread {
  uint64_t launch, block, index;
  uint64_t argument, shared;  // their addresses
  Shuffle* shuffle;
  int position;  // 0 at the start, then the number of the barrier or shuffle that it has reached, or `finished`
};

constexpr int finished = -1;

struct Kernel {
  int (*resume)(const Thread& thread, uint64_t* registers);  // runs until it must wait, and returns the position
  uint64_t registers, argument_bytes, shared_bytes, most_threads;
};

// Throws unless the kernel may make this access.
void check_access(const Thread& thread, Site& site, uint64_t address, uint64_t bytes, bool writes);

}  // namespace simulated
