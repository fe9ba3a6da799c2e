// The plain data that a kernel is given: a table with one Entry per tensor, cut into chunks.
#pragma once

#include "portable.h"

namespace pp {

// Fixed, so that the order of every sum is the same however many threads share the work.
constexpr int64_t kChunk = 16384;

constexpr int kThreads = 256;  // of a CUDA block
constexpr int kStates = 3, kSettings = 10;  // the most that a rule may have

enum class Dtype : uint8_t { f32, f16, bf16, i16, u8, other };

// One parameter group. Each rule names the settings in a struct of its own.
struct Group {
  double lr;
  const float* lr_on_device;  // or null
  double settings[kSettings];
};

struct Entry {
  void *weight, *grad;
  void* master;  // float32 behind float16, an int16 remainder behind bfloat16, or null
  float *step, *state[kStates];
  float* scalar;   // state that is one number for the whole tensor
  uint8_t* codes;  // if the moments are in 8 bits, and not in `state`
  int64_t size, first_chunk;
  int32_t row, group;  // the row is its place in the caller's order; entries are sorted by format
  uint32_t seed;       // of its random bits
  bool aligned;        // every pointer is a multiple of 16
  bool stochastic;     // a bfloat16 weight without a master is rounded at random
};

// Room for what a rule works out for one tensor and one step.
struct Workspace {
  float words[24];
};

// Pass one fills `squares` and `largest`, which is infinite if any value is not finite.
// A rule's earlier stage fills what its next one needs.
struct Sums {
  double squares, largest, update_squares;
};

// How the gradients are treated. The pointers are on the tensors' device and may be null.
struct Control {
  const Sums* measured;
  const float *grad_scale, *found_inf;  // as torch's GradScaler supplies them
  const float* factor;                  // pass one multiplies the gradients by this and by `unscale`
  double unscale, max_norm;
  float max_value;
  bool write_grads;
};

// An activation and its codes. The kernels of activations.h take this, and no table.
struct Matrix {
  void* values;
  uint8_t* codes;
  uint32_t* ranges;
  float* columns;
  int64_t rows, width;
};

// The argument of every kernel. A launch covers `count` entries from `first` on.
struct Job {
  const Group* groups;
  const Entry* entries;
  Workspace* workspaces;
  Sums *total, *per_row, *per_chunk;
  int64_t first, count;
  Control control;
  Matrix matrix{};
};

// A piece of a table that travels as a kernel's argument, which may take 4,096 bytes.
struct Parcel {
  static constexpr int64_t capacity = 500;
  uint64_t words[capacity];
  uint64_t* to;
  int64_t count;
};

}  // namespace pp
