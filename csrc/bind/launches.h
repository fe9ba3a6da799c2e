// Each pass as a sequence of launches. A back end only has to run them in order.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "bind/plan.h"

namespace pp {

template <class Argument>
struct Launch {
  KernelId kernel;
  int64_t blocks;
  Argument argument;
  const void* pointer = nullptr;

  // What cuLaunchKernel takes: the address of an array of pointers to the arguments.
  uintptr_t parameters() { return reinterpret_cast<uintptr_t>(&(pointer = &argument)); }
};

struct Launches {
  std::vector<Launch<Job>> all;
  int64_t values;

  void add(KernelId kernel, int64_t blocks, const Job& job) {
    if (blocks) all.push_back({kernel, blocks, job});
  }

  void add_for_each_format(KernelId kernel, const Plan& plan, Job job) {
    for (const Span& span : plan.spans) {
      kernel.format = span.format, kernel.coded = span.coded, job.first = span.first, job.count = span.count;
      add(kernel, span.chunks, job);
    }
  }
};

inline int stages_of(int rule) {
  int stages = 0;
  with_item(Rules{}, rule, [&](auto found) { stages = found.stages; });
  return stages;
}

inline Launches pass_one(const Plan& plan, const Job& job) {
  Launches launches{{}, plan.values};
  launches.add_for_each_format({KernelId::measure}, plan, job);
  launches.add({KernelId::sum_chunks}, plan.size(), job);
  launches.add({KernelId::sum_rows}, 1, job);
  return launches;
}

inline Launches pass_two(const Plan& plan, const Job& job) {
  if (plan.rule < 0) throw std::invalid_argument("this plan has no rule");
  if (job.control.max_norm > 0 && !job.control.measured) throw std::invalid_argument("clipping by norm needs pass one");
  Launches launches{{}, plan.values};
  launches.add({KernelId::prepare, plan.rule}, (plan.size() + kThreads - 1) / kThreads, job);
  for (int stage = 0; stage < stages_of(plan.rule); ++stage) {
    if (stage > 0) launches.add({KernelId::sum_chunks}, plan.size(), job);
    launches.add_for_each_format({KernelId::update, plan.rule, stage}, plan, job);
  }
  return launches;
}

inline Launches conversion(const Plan& plan, const Job& job, bool joins) {
  Launches launches{{}, plan.values};
  launches.add_for_each_format({joins ? KernelId::join : KernelId::split}, plan, job);
  return launches;
}

// One step of activations.h. The caller has made the three arrays to fit the values.
inline Launches coding(KernelId::Task task, const View& values, uint8_t* codes, uint32_t* ranges, float* columns) {
  const auto format = format_of(values.type, values.type);
  const auto& raw = values.raw;
  if (!format || raw.ndim != 2 || raw.strides[1] != 1 || !values.dense())
    throw std::invalid_argument("only a contiguous matrix of floats on the kernels' device can be coded");
  Job job{};
  job.matrix = {values.data(), codes, ranges, columns, raw.shape[0], raw.shape[1]};
  Launches launches{{}, values.size};
  const int rows = task == KernelId::survey ? kBand : 1, each = items_in_launch_block(rows);
  launches.add({task, 0, 0, *format}, (items_of(job.matrix, rows) + each - 1) / each, job);
  return launches;
}

// The table in pieces that each fit a kernel's arguments.
inline std::vector<Launch<Parcel>> parcels(const Plan& plan, uint64_t* block) {
  std::vector<uint64_t> words(plan.table_bytes() / sizeof(uint64_t));
  plan.copy_table(words.data());
  std::vector<Launch<Parcel>> launches;
  for (int64_t done = 0; done < int64_t(words.size()); done += Parcel::capacity) {
    Parcel parcel{{}, block + done, std::min(Parcel::capacity, int64_t(words.size()) - done)};
    std::copy_n(words.begin() + done, parcel.count, parcel.words);
    launches.push_back({{}, 1, parcel});
  }
  return launches;
}

namespace {

// A kernel's type as C++ spells it, for NVRTC.
inline std::string spell(SumChunks) { return "SumChunks"; }
inline std::string spell(SumRows) { return "SumRows"; }
template <class Grad>
std::string spell(Measure<Grad>) {
  return std::string("Measure<") + Grad::name + ">";
}
template <class Weight, bool Joins>
std::string spell(Convert<Weight, Joins>) {
  return std::string("Convert<") + Weight::name + (Joins ? ", true>" : ", false>");
}
template <template <class> class Step, class Type>
std::string spell(Coding<Step, Type>) {
  return std::string("Coding<") + Step<Type>::name + ", " + Type::name + ">";
}
template <class Rule>
std::string spell(Prepare<Rule>) {
  return std::string("Prepare<") + Rule::name + ">";
}
template <class Rule, int Stage, class Weight, class Grad>
std::string spell(Update<Rule, Stage, Format<Weight, Grad>>) {
  return std::string("Update<") + Rule::name + ", " + std::to_string(Stage) + ", Format<" + Weight::name + ", " + Grad::name + ">>";
}
template <class Rule, int Stage, class Format>
std::string spell(CodedUpdate<Rule, Stage, Format>) {
  return "Coded" + spell(Update<Rule, Stage, Format>{});
}

inline std::string name_of(KernelId id) {
  std::string name;
  with_kernel(id, [&](auto kernel) { name = spell(kernel); });
  return name;
}

inline std::set<std::string> shared_kernels() {
  std::set<std::string> names{"Parcel", name_of({KernelId::sum_chunks}), name_of({KernelId::sum_rows})};
  for (const auto task : {KernelId::measure, KernelId::join, KernelId::split, KernelId::survey, KernelId::encode, KernelId::decode})
    for_each(Formats{}, [&](int format, auto) { names.insert(name_of({task, 0, 0, format})); });
  names.erase("");  // not every format has a conversion
  return names;
}

// Those for moments in 8 bits are a set of their own, which comes on top.
inline std::set<std::string> kernels_of(int rule, bool coded) {
  std::set<std::string> names;
  if (!coded) names.insert(name_of({KernelId::prepare, rule}));
  for (int stage = 0; stage < stages_of(rule); ++stage)
    for_each(Formats{}, [&](int format, auto) { names.insert(name_of({KernelId::update, rule, stage, format, coded})); });
  names.erase("");  // the rule has none
  return names;
}

}  // namespace
}  // namespace pp
