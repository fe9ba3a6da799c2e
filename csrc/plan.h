// Turns Python's tensors into a Table. Every pointer is read and checked anew for each use.
#pragma once

#include <memory>
#include <vector>

#include "rows.h"

namespace pp {

class Plan {
 public:
  std::vector<Entry> entries;
  std::vector<int64_t> rejected;      // these keep an empty entry, so that indices stay the caller's
  nb::list weights, grads;            // kept alive while the driver runs without the GIL
  nb::object on_device = nb::none();  // the owner of a GPU's copy, which serves both passes
  const Rule rule;

  Plan(const Viewer& viewer, Rule rule, const Rows& found)
      : entries(found.rows.size()), weights(found.weights), grads(found.grads), rule(rule), viewer_(viewer) {
    const std::vector<Row>& rows = found.rows;
    for (size_t i = 0; i < rows.size(); ++i) {
      for (int depth = 0; depth < Viewer::depths; ++depth)
        if (const size_t ahead = i + kAhead * (Viewer::depths - depth); ahead < rows.size())
          for (int field = kWeight; field < kFields; ++field)
            if (rows[ahead][field] != Py_None) viewer.foresee(rows[ahead][field], depth, Viewer::kStorage);
      if (rows[i][kGrad] == Py_None) continue;
      if (!(rule == Rule::measure ? read_grad(entries[i], viewer(rows[i][kGrad])) : read_row(entries[i], rows[i])))
        reject(i);
    }
    reject_overlaps();
    for (Entry& e : entries) {
      e.first_chunk = chunks_;
      values_ += e.size;
      half_grads_ |= e.grad_type != Dtype::f32;
      half_weights_ |= e.weight_type != Dtype::f32;
      chunks_ += (e.size + kChunk - 1) / kChunk;
      const void* pointers[] = {e.weight, e.grad, e.master, e.first, e.second, e.peak};
      e.aligned = std::all_of(std::begin(pointers), std::end(pointers),
                              [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; });
    }
  }

  // All or one: OpenMP ends and starts threads whenever a team's size differs from torch's.
  int threads(int available) const { return values_ > 2 * kChunk ? available : 1; }

  // A GPU works in one block of its own memory: a copy of the entries, and behind it the partial sums.
  size_t table_bytes() const { return entries.size() * sizeof(Entry); }
  size_t device_bytes() const { return table_bytes() + partial_sums() * sizeof(Sums); }

  // `copy` is that block, or null on a CPU. Without `per_tensor`, the tensors' sums stay among the partial ones.
  Table table(Entry* copy, Sums* total, Sums* per_tensor) {
    if (!copy && !partial_) partial_.reset(new Sums[partial_sums()]);
    Sums* partial = copy ? reinterpret_cast<Sums*>(copy + entries.size()) : partial_.get();
    return {copy ? copy : entries.data(), int64_t(entries.size()), chunks_, total,
            per_tensor ? per_tensor : partial + chunks_, partial, half_grads_, half_weights_};
  }

 private:
  size_t partial_sums() const { return chunks_ + entries.size(); }

  static bool floating(Dtype type) { return type == Dtype::f32 || type == Dtype::f16 || type == Dtype::bf16; }

  void reject(size_t i) {
    entries[i] = Entry{};
    rejected.push_back(int64_t(i));
  }

  bool read_grad(Entry& e, const View& grad) const {
    if (!floating(grad.type) || !grad.dense()) return false;
    e.grad = grad.data();
    e.grad_type = grad.type;
    e.size = grad.size;
    return true;
  }

  // None gives a null pointer. `like` is null for a scalar.
  template <class T>
  bool read_optional(T*& pointer, PyObject* object, Dtype type, const View* like) const {
    if (object == Py_None) return true;
    const View view = viewer_(object);
    if (view.type != type || !(like ? view.laid_out_like(*like) : view.size == 1)) return false;
    pointer = reinterpret_cast<T*>(view.data());
    return true;
  }

  bool read_hyper(nb::handle tuple) {
    Hyper& h = hyper_ = Hyper{};
    const nb::object lr = tuple[0];
    h.beta1 = nb::cast<double>(tuple[1]);
    h.beta2 = nb::cast<double>(tuple[2]);
    h.eps = nb::cast<double>(tuple[3]);
    h.weight_decay = nb::cast<double>(tuple[4]);
    int field = 5;
    for (bool* flag : {&h.decoupled, &h.maximize, &h.bias_correction, &h.nesterov, &h.grad_averaging,
                       &h.always_adapt})
      *flag = nb::cast<bool>(tuple[field++]);
    if (!PyFloat_Check(lr.ptr())) return read_optional(h.lr_on_device, lr.ptr(), Dtype::f32, nullptr);
    h.lr = nb::cast<double>(lr);
    return true;
  }

  bool read_row(Entry& e, const Row& row) {
    if (row[kHyper] != hyper_source_) hyper_fits_ = read_hyper(hyper_source_ = row[kHyper]);
    e.hyper = hyper_;
    const View weight = viewer_(row[kWeight]), grad = viewer_(row[kGrad]);
    if (!hyper_fits_ || !floating(weight.type) || !read_grad(e, grad) || !grad.laid_out_like(weight)) return false;
    nb::handle master = weight.type == Dtype::f32 ? Py_None : row[kMaster];
    if (PyUnicode_Check(master.ptr())) master = nb::getattr(row[kWeight], master, Py_None);  // the weight keeps it
    e.weight = weight.data();
    e.weight_type = weight.type;
    return read_optional(e.master, master.ptr(), weight.type == Dtype::bf16 ? Dtype::i16 : Dtype::f32, &weight) &&
           read_optional(e.step, row[kStep], Dtype::f32, nullptr) &&
           read_optional(e.first, row[kFirst], Dtype::f32, &weight) &&
           read_optional(e.second, row[kSecond], Dtype::f32, &weight) &&
           read_optional(e.peak, row[kPeak], Dtype::f32, &weight) &&
           (rule == Rule::sgd || (row[kStep] != Py_None && row[kFirst] != Py_None && row[kSecond] != Py_None));
  }

  // Two tensors over the same memory must be updated one after the other, which torch does.
  void reject_overlaps() {
    struct Range {
      uintptr_t begin, end;
      size_t index;
    };
    std::vector<Range> ranges;
    ranges.reserve(entries.size());
    for (size_t i = 0; i < entries.size(); ++i) {
      const Entry& e = entries[i];
      const auto begin = reinterpret_cast<uintptr_t>(e.weight ? e.weight : e.grad);
      const Dtype type = e.weight ? e.weight_type : e.grad_type;
      if (e.size) ranges.push_back({begin, begin + uintptr_t(e.size) * (type == Dtype::f32 ? 4 : 2), i});
    }
    std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
    uintptr_t reach = 0;
    for (size_t k = 0; k < ranges.size(); ++k) {
      const Range& range = ranges[k];
      if (range.begin < reach || (k + 1 < ranges.size() && ranges[k + 1].begin < range.end)) reject(range.index);
      reach = std::max(reach, range.end);
    }
    std::sort(rejected.begin(), rejected.end());
  }

  Viewer viewer_;
  std::unique_ptr<Sums[]> partial_;
  int64_t values_ = 0, chunks_ = 0;
  bool half_grads_ = false, half_weights_ = false;
  PyObject* hyper_source_ = nullptr;
  Hyper hyper_{};
  bool hyper_fits_ = false;
};

}  // namespace pp
