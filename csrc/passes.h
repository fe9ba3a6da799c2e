// The two passes as a sequence of launches on a Grid, which the CPU and CUDA drivers supply.
//
//   grid.each(n, task)            task(begin, end) for ranges that cover every index below n once
//   grid.run(blocks, task)        task.run<L>(block, worker) for every worker of every block
//   grid.sum(blocks, task, out)   the same, with the workers' Sums merged into out[block]
#pragma once

#include <type_traits>

#include "prefetch.h"
#include "rules.h"

namespace pp {
namespace {

struct Worker {
  int index, count;
};

PP_INLINE Sums merge(Sums a, Sums b) {
  return {a.squares + b.squares, fmax(a.largest, b.largest), a.update_squares + b.update_squares};
}

// The last tensor that starts at or before the chunk; empty tensors are thereby passed over.
PP_INLINE int64_t tensor_of(const Table& table, int64_t chunk) {
  int64_t low = 0, high = table.tensors;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (table.entries[middle].first_chunk <= chunk ? low : high) = middle;
  }
  return low;
}

template <class L, class Op>
PP_INLINE Sums sweep(const Op& op, int64_t begin, int64_t end, Worker worker) {
  Running<L> running;
  for (int64_t i = begin + worker.index * L::width; i < end; i += worker.count * L::width)
    op.template at<L>(i, running);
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

// One worker's share of a chunk: whole packs first, then single values.
template <class L, class Op>
PP_INLINE Sums sweep_chunk(const Op& op, const Entry& e, int64_t chunk, Worker worker) {
  const int64_t begin = (chunk - e.first_chunk) * kChunk;
  const int64_t end = begin + kChunk < e.size ? begin + kChunk : e.size;
  const int64_t tail = L::needs_alignment && !op.aligned() ? begin : end - (end - begin) % L::width;
  return merge(sweep<L>(op, begin, tail, worker), sweep<Plain<1>>(op, tail, end, worker));
}

struct MeasureChunk {
  Table table;
  float factor;

  template <class L>
  PP_INLINE Sums run(int64_t chunk, Worker worker) const {
    const Entry& e = table.entries[tensor_of(table, chunk)];
    Sums sums = sweep_chunk<L>(Measure{e.grad, e.grad_type, factor, 1.0f}, e, chunk, worker);
    // Rarely the squares leave float32's range. Sum them again, shifted by a power of two.
    if (sums.largest > 0x1p50 || (sums.largest < 0x1p-40 && sums.largest > 0)) {
      const float weight = sums.largest > 1 ? 0x1p-80f : 0x1p90f;
      sums = sweep_chunk<L>(Measure{e.grad, e.grad_type, 1.0f, weight}, e, chunk, worker);
      sums.squares /= double(weight) * weight;
    }
    return sums;
  }
};

PP_INLINE Sums merge_range(const Sums* parts, int64_t count, Worker worker) {
  Sums sums{};
  for (int64_t i = worker.index; i < count; i += worker.count) sums = merge(sums, parts[i]);
  return sums;
}

struct SumTensor {
  Table table;

  template <class L>
  PP_INLINE Sums run(int64_t tensor, Worker worker) const {
    const Entry& e = table.entries[tensor];
    return merge_range(table.per_chunk + e.first_chunk, (e.size + kChunk - 1) / kChunk, worker);
  }
};

struct SumAll {
  Table table;

  template <class L>
  PP_INLINE Sums run(int64_t, Worker worker) const {
    return merge_range(table.per_tensor, table.tensors, worker);
  }
};

struct Prepare {
  Table table;
  Rule rule;
  Control control;

  PP_INLINE void operator()(int64_t begin, int64_t end) const {
    Corrections corrections;
    for (int64_t i = begin; i < end; ++i) {
#ifndef __CUDACC__
      if (i + 16 < end) prefetch(table.entries[i + 16].step);  // the counts lie scattered over the heap
#endif
      prepare(table.entries[i], rule, control, corrections);
    }
  }
};

PP_INLINE bool is_usual(const Entry& e, Dtype type) {
  return e.weight_type == type && e.grad_type == type && !e.peak && e.c.max_value == 0.0f && e.hyper.grad_averaging;
}

template <class Op>
PP_INLINE Op as_usual(Op op, Dtype type) {
  op.e.weight_type = op.e.grad_type = type;
  op.e.peak = nullptr;
  op.e.c.max_value = 0.0f;
  op.e.hyper.grad_averaging = true;
  if (type == Dtype::f32) op.e.master = nullptr;
  return op;
}

template <class Op>
struct UpdateChunk {
  Table table;

  template <class L>
  PP_INLINE Sums run(int64_t chunk, Worker worker) const {
    const int64_t tensor = tensor_of(table, chunk);
    if (table.entries[tensor].c.skip) return {};
    Op op{{table.entries[tensor]}};  // a copy, which the loop's stores cannot alias
    if constexpr (std::is_same_v<Op, LambMove>) op.trust(table.per_tensor[tensor]);
#ifndef __CUDACC__
    // A CPU feels the loop's branches. In the usual cases, let the compiler see that they are constant.
    if (is_usual(op.e, Dtype::f32)) return sweep_chunk<L>(as_usual(op, Dtype::f32), op.e, chunk, worker);
    if (is_usual(op.e, Dtype::f16)) return sweep_chunk<L>(as_usual(op, Dtype::f16), op.e, chunk, worker);
    if (is_usual(op.e, Dtype::bf16)) return sweep_chunk<L>(as_usual(op, Dtype::bf16), op.e, chunk, worker);
#endif
    return sweep_chunk<L>(op, op.e, chunk, worker);
  }
};

template <class Grid>
void measure(Driver::Place place, Table table, float factor) {
  const Grid grid(place);
  grid.sum(table.chunks, MeasureChunk{table, factor}, table.per_chunk);
  grid.sum(table.tensors, SumTensor{table}, table.per_tensor);
  grid.sum(1, SumAll{table}, table.total);
}

template <class Grid>
void update(Driver::Place place, Table table, Rule rule, Control control) {
  const Grid grid(place);
  grid.each(table.tensors, Prepare{table, rule, control});
  if (rule == Rule::adam) grid.run(table.chunks, UpdateChunk<Adam>{table});
  if (rule == Rule::sgd) grid.run(table.chunks, UpdateChunk<Sgd>{table});
  if (rule == Rule::lamb) {
    grid.sum(table.chunks, UpdateChunk<LambMoments>{table}, table.per_chunk);
    grid.sum(table.tensors, SumTensor{table}, table.per_tensor);
    grid.run(table.chunks, UpdateChunk<LambMove>{table});
  }
}

}  // namespace
}  // namespace pp
