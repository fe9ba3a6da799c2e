// Turns Python's tensors into a Table. Every pointer is read and checked anew for each use.
#pragma once

#include <vector>

#include "tensor_view.h"

namespace pp {

class Plan {
 public:
  std::vector<Entry> entries;
  std::vector<int64_t> rejected;  // these keep an empty entry, so that indices stay the caller's
  int64_t chunks = 0;
  const Rule rule;

  // `items` holds gradients for Rule::measure, and otherwise _kernels.interface.Row tuples.
  Plan(const Viewer& viewer, Rule rule, nb::list items, std::pair<int, int> device)
      : entries(items.size()), rule(rule), viewer_(viewer), items_(items), device_(device) {
    for (size_t i = 0; i < entries.size(); ++i) {
      Entry& e = entries[i];
      PyObject* item = PyList_GET_ITEM(items.ptr(), i);
      if (!(rule == Rule::measure ? read_grad(e, viewer_(item, device_)) : read_row(e, item))) reject(i);
    }
    reject_overlaps();
    for (Entry& e : entries) {
      e.first_chunk = chunks;
      chunks += (e.size + kChunk - 1) / kChunk;
      const void* pointers[] = {e.weight, e.grad, e.master, e.first, e.second, e.peak};
      e.aligned = std::all_of(std::begin(pointers), std::end(pointers),
                              [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; });
    }
  }

  int64_t workspace_rows() const { return 1 + int64_t(entries.size()) + chunks; }

  Table table(Entry* on_device, Sums* workspace) {
    const int64_t tensors = int64_t(entries.size());
    return {on_device ? on_device : entries.data(), tensors, chunks,
            workspace, workspace + 1, workspace + 1 + tensors};
  }

 private:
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
    const View view = viewer_(object, device_);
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

  bool read_row(Entry& e, PyObject* row) {
    if (!PyTuple_Check(row) || PyTuple_GET_SIZE(row) != 8) throw nb::type_error("a row has eight fields");
    const auto field = [row](int i) { return PyTuple_GET_ITEM(row, i); };
    if (field(0) != hyper_source_) hyper_fits_ = read_hyper(hyper_source_ = field(0));
    e.hyper = hyper_;
    const View weight = viewer_(field(1), device_), grad = viewer_(field(2), device_);
    if (!hyper_fits_ || !floating(weight.type) || !read_grad(e, grad) || !grad.laid_out_like(weight)) return false;
    if (weight.type == Dtype::f32 && field(3) != Py_None) return false;
    if (rule != Rule::sgd && (field(4) == Py_None || field(5) == Py_None || field(6) == Py_None)) return false;
    e.weight = weight.data();
    e.weight_type = weight.type;
    return read_optional(e.master, field(3), weight.type == Dtype::bf16 ? Dtype::i16 : Dtype::f32, &weight) &&
           read_optional(e.step, field(4), Dtype::f32, nullptr) &&
           read_optional(e.first, field(5), Dtype::f32, &weight) &&
           read_optional(e.second, field(6), Dtype::f32, &weight) &&
           read_optional(e.peak, field(7), Dtype::f32, &weight);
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
  nb::list items_;  // keeps the tensors alive
  std::pair<int, int> device_;
  PyObject* hyper_source_ = nullptr;
  Hyper hyper_{};
  bool hyper_fits_ = false;
};

}  // namespace pp
