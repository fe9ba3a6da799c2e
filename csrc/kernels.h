// The kernels of the two passes, for the CPU and CUDA alike. bind/launches.h puts them in order.
//
// A launch is a number of blocks, each shared by some workers. A kernel has
//   run<L>(job, block, worker)   that worker's share, L::width values at a time
//   sums, out(job, block)        whether, and where, the workers' results are merged
//   narrowest                    the bytes of the smallest value that it streams
#pragma once

#include "rules/all.h"

namespace pp {
namespace {

struct Worker {
  int index, count;
};

PP_INLINE Sums merge(Sums a, Sums b) {
  return {a.squares + b.squares, fmax(a.largest, b.largest), a.update_squares + b.update_squares};
}

PP_INLINE int64_t chunk_of(const Job& job, int64_t block) { return job.entries[job.first].first_chunk + block; }

// The last entry that starts at or before the chunk; empty ones are thereby passed over.
PP_INLINE int64_t entry_of(const Job& job, int64_t chunk) {
  int64_t low = job.first, high = job.first + job.count;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (job.entries[middle].first_chunk <= chunk ? low : high) = middle;
  }
  return low;
}

template <class L, class Op>
PP_INLINE Sums sweep(const Op& op, int32_t begin, int32_t end, Worker worker) {
  Running<L> running;
  PP_ROLLED
  for (int32_t i = begin + worker.index * L::width; i < end; i += worker.count * L::width) op.template at<L>(i, running);
  Sums sums{};
  uint32_t largest = 0;
  for (int k = 0; k < L::width; ++k) {
    sums.squares += running.squares[k];
    sums.update_squares += running.update_squares[k];
    largest = running.largest[k] > largest ? running.largest[k] : largest;
  }
  sums.largest = bit_cast<float>(largest < 0x7f800000u ? largest : 0x7f800000u);
  return sums;
}

// The entry, cut down to at most `most` values from `begin` on. Within those, 32 bits are enough for an index.
template <class Format>
PP_INLINE Entry part_of(Entry e, int64_t begin, int64_t most) {
  e.size = e.size - begin < most ? e.size - begin : most;
  e.grad = static_cast<char*>(e.grad) + begin * Format::Grad::bytes;
  if (e.weight) e.weight = static_cast<char*>(e.weight) + begin * Format::Weight::bytes;
  if (e.master) e.master = static_cast<char*>(e.master) + begin * Format::Weight::master_bytes;
  for (float*& state : e.state)
    if (state) state += begin;
  e.seed += uint32_t(begin);
  return e;
}

PP_INLINE int64_t begin_of(const Entry& e, int64_t chunk) { return (chunk - e.first_chunk) * kChunk; }

// One worker's share of a chunk: whole packs first, then single values.
template <class L, class Op>
PP_INLINE Sums sweep_chunk(const Op& op, int32_t begin, int32_t end, bool aligned, Worker worker) {
  const int32_t tail = L::needs_alignment && !aligned ? begin : end - end % L::width;
  return merge(sweep<L>(op, begin, tail, worker), sweep<Plain<1>>(op, tail, end, worker));
}

// Pass one, a block per chunk. It can multiply the gradients in place first.
template <class Grad>
struct Measure {
  static constexpr bool sums = true;
  static constexpr int narrowest = Grad::bytes;

  void* grad;
  float factor, shift;  // the shift only guards the squares

  template <class L>
  PP_INLINE void at(int64_t i, Running<L>& running) const {
    L::foresee(grad, i * Grad::bytes + 2048);  // a lone stream moves fast, so look further ahead
    auto g = Grad::template load<L>(grad, i);
    if (factor != 1.0f) Grad::template store<L>(grad, i, g = g * factor);
    // As integers, magnitudes keep their order and NaN sorts above infinity.
    const auto size = magnitude<L>(g);
    running.largest = L::larger(running.largest, size);
    g = g * shift;
    running.squares = running.squares + g * g;
  }

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t block, Worker worker) {
    const int64_t chunk = chunk_of(job, block);
    const Entry& whole = job.entries[entry_of(job, chunk)];
    const Entry e = part_of<Format<Grad, Grad>>(whole, begin_of(whole, chunk), kChunk);
    // The order of a sum follows from this, so it must not depend on what else the entry holds.
    const bool aligned = reinterpret_cast<uint64_t>(e.grad) % 16 == 0;
    const Control& control = job.control;
    Measure op{e.grad, float(control.unscale) * (control.factor ? *control.factor : 1.0f), 1.0f};
    PP_ROLLED
    while (true) {
      Sums result = sweep_chunk<L>(op, 0, int32_t(e.size), aligned, worker);
      if (op.shift != 1.0f) result.squares /= double(op.shift) * op.shift;
      const bool in_range = result.largest <= 0x1p50 && (result.largest >= 0x1p-40 || result.largest == 0);
      if (in_range || op.shift != 1.0f) return result;
      // Rarely the squares leave float32's range. Sum them again, shifted by a power of two.
      op = {e.grad, 1.0f, result.largest > 1 ? 0x1p-80f : 0x1p90f};
    }
  }
  static PP_INLINE Sums* out(const Job& job, int64_t block) { return job.per_chunk + chunk_of(job, block); }
};

PP_INLINE Sums merge_range(const Sums* parts, int64_t count, Worker worker) {
  Sums sums{};
  PP_ROLLED
  for (int64_t i = worker.index; i < count; i += worker.count) sums = merge(sums, parts[i]);
  return sums;
}

// A block per entry.
struct SumChunks {
  static constexpr bool sums = true;
  static constexpr int narrowest = 4;

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t block, Worker worker) {
    const Entry& e = job.entries[block];
    return merge_range(job.per_chunk + e.first_chunk, (e.size + kChunk - 1) / kChunk, worker);
  }
  static PP_INLINE Sums* out(const Job& job, int64_t block) { return job.per_row + job.entries[block].row; }
};

// One block.
struct SumRows {
  static constexpr bool sums = true;
  static constexpr int narrowest = 4;

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t, Worker worker) {
    return merge_range(job.per_row, job.count, worker);
  }
  static PP_INLINE Sums* out(const Job& job, int64_t) { return job.total; }
};

template <class Rule>
struct Prepared {
  GradTreatment treatment;
  typename Rule::Coefficients coefficients;
  uint32_t counter;
  float scalar;  // as it was before this step

  static PP_INLINE Prepared& of(const Job& job, int64_t entry) {
    static_assert(sizeof(Prepared) <= sizeof(Workspace) && sizeof(typename Rule::Settings) <= sizeof(Group::settings));
    return *reinterpret_cast<Prepared*>(job.workspaces + entry);
  }
};

PP_INLINE GradTreatment treatment_of(const Control& control) {
  const double unscale = control.unscale / (control.grad_scale ? *control.grad_scale : 1.0f);
  const bool skip = (control.found_inf && *control.found_inf != 0.0f) ||
                    (control.measured && !(control.measured->largest * unscale <= 0x1.fffffep127));
  const float clip =
      control.max_norm > 0 ? float(fmin(1.0, control.max_norm / (sqrt(control.measured->squares) * unscale + 1e-6))) : 1.0f;
  const bool changes = float(unscale) != 1.0f || clip != 1.0f || control.max_value > 0.0f;
  return {skip, control.write_grads && changes, float(unscale), clip, control.max_value};
}

// Pass two begins here, with a block per kThreads entries: count the step, and work out its coefficients.
template <class Rule>
struct Prepare {
  static constexpr bool sums = false;
  static constexpr int narrowest = 4;

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t block, Worker worker) {
    Prepared<Rule> prepared{treatment_of(job.control), {}, 0, 0.0f};
    int32_t last_group = -1;
    float last_step = 0;
    PP_ROLLED
    for (int64_t i = block * kThreads + worker.index; i < (block + 1) * kThreads && i < job.count; i += worker.count) {
      const Entry& e = job.entries[i];
      const float step = e.step && !prepared.treatment.skip ? *e.step += 1.0f : 0.0f;
      if (e.group != last_group || step != last_step) {  // neighbours mostly agree, and pow is slow beside a small tensor
        const Group& group = job.groups[last_group = e.group];
        const auto& settings = *reinterpret_cast<const typename Rule::Settings*>(group.settings);
        prepared.coefficients = Rule::prepare(settings, group.lr_on_device ? *group.lr_on_device : group.lr, last_step = step);
      }
      prepared.counter = first_counter(e.seed, step);
      prepared.scalar = e.scalar ? *e.scalar : 0.0f;
      Prepared<Rule>::of(job, i) = prepared;
    }
    return {};
  }
};

// One stage of a rule, a block per chunk.
template <class Rule, int Stage, class Format>
struct Update {
  static constexpr bool sums = Stage + 1 < Rule::stages;
  static constexpr int narrowest = Format::Weight::bytes;

  Entry e;  // copies, which the loop's stores cannot alias
  Prepared<Rule> prepared;

  template <class L>
  PP_INLINE void at(int64_t i, Running<L>& running) const {
    Rule::template apply<Stage>(prepared.coefficients, Values<L, Format>{e, prepared.treatment, i, running});
  }

  // Over the whole tensor, whose seed becomes the counter of its first value.
  static PP_INLINE Update of(const Job& job, int64_t chunk) {
    const int64_t entry = entry_of(job, chunk);
    Update op{job.entries[entry], Prepared<Rule>::of(job, entry)};
    op.e.seed = op.prepared.counter;
    if constexpr (Stage > 0) Rule::learn(op.prepared.coefficients, job.per_row[op.e.row], op.prepared.scalar);
    return op;
  }

  template <class L>
  static PP_INLINE Sums run(const Job& job, int64_t block, Worker worker) {
    const int64_t chunk = chunk_of(job, block);
    Update op = of(job, chunk);
    if (op.prepared.treatment.skip) return {};
    if (Stage > 0 && op.e.scalar && chunk == op.e.first_chunk && worker.index == 0) *op.e.scalar = op.prepared.scalar;
    op.e = part_of<Format>(op.e, begin_of(op.e, chunk), kChunk);
    return sweep_chunk<L>(op, 0, int32_t(op.e.size), op.e.aligned, worker);
  }
  static PP_INLINE Sums* out(const Job& job, int64_t block) { return job.per_chunk + chunk_of(job, block); }
};

}  // namespace
}  // namespace pp
