// The CUDA kernels and their launches, written against a Runtime so that a host can run them too.
//
//   runtime.launch(blocks, kernel)   kernel(block, shared) on kThreads threads a block
//   block.phase(f)                   f(thread) on every thread, then a barrier
#pragma once

#include "passes.h"

namespace pp {
namespace {

constexpr int kThreads = 256;

// 16 bytes are eight halves, or four float32 values. Tables without halves get kernels of their
// own, because the registers for eight lanes leave room for fewer blocks.
using AnyLanes = Plain<8, true>;
struct Float32Lanes : Plain<4, true> {
  static constexpr bool takes_halves = false;
};

template <class Task>
struct EachKernel {
  Task task;
  int64_t count;

  template <class Block>
  PP_INLINE void operator()(Block block, Sums*) const {
    block.phase([&](int thread) {
      const int64_t i = block.index * kThreads + thread;
      if (i < count) task(i, i + 1);
    });
  }
};

template <class ThreadLanes, class Task>
struct RunKernel {
  Task task;

  template <class Block>
  PP_INLINE void operator()(Block block, Sums*) const {
    block.phase([&](int thread) { task.template run<ThreadLanes>(block.index, {thread, kThreads}); });
  }
};

// A fixed tree and no atomics: the same input gives the same bits.
template <class ThreadLanes, class Task>
struct SumKernel {
  Task task;
  Sums* out;

  template <class Block>
  PP_INLINE void operator()(Block block, Sums* shared) const {
    block.phase([&](int thread) {
      shared[thread] = task.template run<ThreadLanes>(block.index, {thread, kThreads});
    });
    for (int half = kThreads / 2; half > 0; half /= 2)
      block.phase([&](int thread) {
        if (thread < half) shared[thread] = merge(shared[thread], shared[thread + half]);
      });
    block.phase([&](int thread) {
      if (thread == 0) out[block.index] = shared[0];
    });
  }
};

template <class Runtime, class ThreadLanes>
struct CudaGrid {
  Runtime runtime;
  explicit CudaGrid(Driver::Place place) : runtime(place) {}

  template <class Task>
  void each(int64_t count, Task task) const {
    if (count) runtime.launch((count + kThreads - 1) / kThreads, EachKernel<Task>{task, count});
  }
  template <class Task>
  void run(int64_t blocks, Task task) const {
    if (blocks) runtime.launch(blocks, RunKernel<ThreadLanes, Task>{task});
  }
  template <class Task>
  void sum(int64_t blocks, Task task, Sums* out) const {
    if (blocks) runtime.launch(blocks, SumKernel<ThreadLanes, Task>{task, out});
  }
};

// A CUDA graph replays a copy from host memory that may be gone by then, but it keeps
// kernel arguments. So during a capture the table travels as arguments, as a short one always does.
struct CopyEntries {
  static constexpr int64_t capacity = kArgumentBytes / sizeof(Entry);
  Entry entries[capacity];
  Entry* to;

  PP_INLINE void operator()(int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) to[i] = entries[i];
  }
};

template <class Grid>
void upload(Driver::Place place, const Entry* from, Entry* to, int64_t count) {
  const Grid grid(place);
  for (int64_t done = 0; done < count; done += CopyEntries::capacity) {
    const int64_t now = count - done < CopyEntries::capacity ? count - done : CopyEntries::capacity;
    CopyEntries task{{}, to + done};
    memcpy(task.entries, from + done, now * sizeof(Entry));
    grid.each(now, task);
  }
}

template <class Runtime, class Any = CudaGrid<Runtime, AnyLanes>, class Float32 = CudaGrid<Runtime, Float32Lanes>>
constexpr Driver cuda_driver() {
  return {[](Driver::Place place, Table table, float factor) {
            (table.half_grads ? measure<Any> : measure<Float32>)(place, table, factor);
          },
          [](Driver::Place place, Table table, Rule rule, Control control) {
            (table.half_grads || table.half_weights ? update<Any> : update<Float32>)(place, table, rule, control);
          },
          upload<Any>};
}

}  // namespace
}  // namespace pp
