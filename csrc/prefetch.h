// Asks the host's cache for memory that is needed soon. Any address will do, valid or not.
#pragma once

namespace pp {
namespace {  // each driver is compiled for its own instruction set, and must keep its own copy

inline void prefetch(const void* address, int lines = 1) {
#ifdef __GNUC__
  for (int line = 0; address && line < lines; ++line) __builtin_prefetch(static_cast<const char*>(address) + 64 * line);
  asm volatile("");  // or GCC drops the calls of any function that does nothing else
#endif
}

}  // namespace
}  // namespace pp
