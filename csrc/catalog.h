// Finds the type of a kernel from the numbers that the host knows it by.
#pragma once

#include "activations.h"
#include "coded_update.h"
#include "convert.h"

namespace pp {

struct KernelId {
  enum Task { measure, sum_chunks, sum_rows, prepare, update, join, split, survey, encode, decode } task;
  int rule = 0, stage = 0, format = 0;  // places in Rules and Formats
  bool coded = false;
};

// One instruction set's way to run a launch.
using CpuDriver = void(KernelId, int64_t blocks, const Job&, int threads);
CpuDriver portable, avx2, avx512;

namespace {

// Calls visit(index, item) for each item of a List.
template <class... Items, class Visit>
void for_each(List<Items...>, Visit visit) {
  int index = 0;
  (visit(index++, Items{}), ...);
}

template <class Items, class Visit>
void with_item(Items items, int wanted, Visit visit) {
  for_each(items, [&](int index, auto item) {
    if (index == wanted) visit(item);
  });
}

template <class Rule, class Format, int Stage = 0, class Visit>
void with_stage(KernelId id, Visit visit) {
  if constexpr (Stage < Rule::stages) {
    if (Stage != id.stage) return with_stage<Rule, Format, Stage + 1>(id, visit);
    if (!id.coded) return visit(Update<Rule, Stage, Format>{});
    if constexpr (Rule::coded_moments > 0) visit(CodedUpdate<Rule, Stage, Format>{});
  }
}

// Calls visit(kernel).
template <class Visit>
void with_kernel(KernelId id, Visit visit) {
  if (id.task == KernelId::sum_chunks) return visit(SumChunks{});
  if (id.task == KernelId::sum_rows) return visit(SumRows{});
  with_item(Formats{}, id.format, [&](auto format) {
    using Format = decltype(format);
    if (id.task == KernelId::measure) return visit(Measure<typename Format::Grad>{});
    if (id.task == KernelId::survey) return visit(Coding<Survey, typename Format::Grad>{});
    if (id.task == KernelId::encode) return visit(Coding<Encode, typename Format::Grad>{});
    if (id.task == KernelId::decode) return visit(Coding<Decode, typename Format::Grad>{});
    if constexpr (Format::Weight::bytes < Format::Grad::bytes) {
      if (id.task == KernelId::join) return visit(Convert<typename Format::Weight, true>{});
      if (id.task == KernelId::split) return visit(Convert<typename Format::Weight, false>{});
    }
    with_item(Rules{}, id.rule, [&](auto rule) {
      using Rule = decltype(rule);
      if (id.task == KernelId::prepare) visit(Prepare<Rule>{});
      if (id.task == KernelId::update) with_stage<Rule, Format>(id, visit);
    });
  });
}

}  // namespace
}  // namespace pp
