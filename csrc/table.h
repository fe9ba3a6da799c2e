// The plain data that the bindings hand to a driver: one Entry per tensor, cut into chunks.
#pragma once

#include <cstdint>

namespace pp {

// Fixed, so that the order of every sum is the same however many threads share the work.
constexpr int64_t kChunk = 16384;

// How much of a table one CUDA launch can take as its arguments.
constexpr int64_t kArgumentBytes = 4000;

enum class Dtype : uint8_t { f32, f16, bf16, i16, other };
enum class Rule : int { measure, adam, sgd, lamb };

// Mirrors precision_plugin._kernels.interface.Hyper. SGD keeps momentum and dampening in the betas.
struct Hyper {
  double lr, beta1, beta2, eps, weight_decay;
  const float* lr_on_device;
  bool decoupled, maximize, bias_correction, nesterov, grad_averaging, always_adapt;
};

// What `prepare` derives for one tensor and one step.
struct Coefficients {
  bool skip, write_grads;
  float unscale, clip, max_value, sign;
  float lr, l2, decay, eps;
  float beta1, gain1, beta2, gain2, correction1, correction2;
};

struct Entry {
  void *weight, *grad;
  void* master;  // float32 behind float16, an int16 remainder behind bfloat16, or null
  float *step, *first, *second, *peak;
  int64_t size, first_chunk;
  Dtype weight_type, grad_type;
  bool aligned;  // every pointer is a multiple of 16
  Hyper hyper;
  Coefficients c;
};

// Pass one fills `squares` and `largest`, which is infinite if any value is not finite.
// LAMB sums its weights into `squares` and its update into `update_squares`.
struct Sums {
  double squares, largest, update_squares;
};

struct Table {
  Entry* entries;
  int64_t tensors, chunks;
  Sums *total, *per_tensor, *per_chunk;
  bool half_grads, half_weights;  // of any entry
};

// How pass two treats the gradients. The pointers are on the tensors' device and may be null.
struct Control {
  const Sums* measured;
  const float *grad_scale, *found_inf;  // as torch's GradScaler supplies them
  double unscale, max_norm;
  float max_value;
  bool write_grads;
};

// One way to run the two passes. Failures are thrown as std::runtime_error.
struct Driver {
  struct Place {
    int device, threads;
    void* stream;
  };
  void (*measure)(Place, Table, float factor);
  void (*update)(Place, Table, Rule, Control);
  void (*upload)(Place, const Entry* from, Entry* to, int64_t count);
};

extern const Driver portable, avx2, avx512, cuda;

}  // namespace pp
