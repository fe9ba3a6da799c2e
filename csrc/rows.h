// Collects the Python objects that a Plan reads. Nothing here looks inside a tensor.
#pragma once

#include <array>
#include <vector>

#include "tensor_view.h"

namespace pp {

// The fields of _kernels.interface.Row.
enum Field { kHyper, kWeight, kGrad, kMaster, kStep, kFirst, kSecond, kPeak, kFields };
using Row = std::array<PyObject*, kFields>;

// The rows borrow their objects, so they must be read before any more Python code runs.
struct Rows {
  std::vector<Row> rows;
  nb::list weights, grads;  // of the rows that have them

  Row& add(nb::handle hyper, nb::handle weight, nb::handle grad) {
    Row& row = rows.emplace_back();
    row.fill(Py_None);
    row[kHyper] = hyper.ptr(), row[kWeight] = weight.ptr(), row[kGrad] = grad.ptr();
    if (!weight.is_none()) weights.append(weight);
    if (!grad.is_none()) grads.append(grad);
    return row;
  }
};

inline Rows rows_of_grads(nb::list grads) {
  Rows found;
  found.rows.reserve(grads.size());
  for (nb::handle grad : grads) found.add(Py_None, Py_None, grad);
  return found;
}

inline Rows rows_of_tuples(nb::list tuples) {
  Rows found;
  for (nb::handle tuple : tuples) {
    if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != kFields)
      throw nb::type_error("a row has eight fields");
    const auto field = [&](int i) { return PyTuple_GET_ITEM(tuple.ptr(), i); };
    Row& row = found.add(field(kHyper), field(kWeight), field(kGrad));
    for (int i = kMaster; i < kFields; ++i) row[i] = field(i);
  }
  return found;
}

inline void foresee_items(nb::handle dict) {
  if (dict && PyDict_Check(dict.ptr())) prefetch(reinterpret_cast<PyDictObject*>(dict.ptr())->ma_keys, 2);
}

// Finds each parameter's dict in `optimizer.state`. Hashing a tensor runs Python code, which
// is avoided for as long as the parameters come in the order of the keys.
class States {
 public:
  explicit States(nb::dict all) : all_(all) { advance(); }

  PyObject* of(PyObject* parameter, bool wanted) {
    PyObject* state = nullptr;
    if (parameter == key_) {
      state = value_;
      advance();
    } else if (wanted && !(state = PyDict_GetItemWithError(all_.ptr(), parameter)) && PyErr_Occurred()) {
      throw nb::python_error();
    }
    return state;
  }

 private:
  void advance() {
    if (!PyDict_Next(all_.ptr(), &position_, &key_, &value_)) key_ = value_ = nullptr;
    prefetch(value_);
  }

  nb::dict all_;
  Py_ssize_t position_ = 0;
  PyObject *key_, *value_;
};

// What _kernels.interface.rows_of does, for the steps over many small tensors that it would dominate.
// State that is missing becomes False, which a Plan rejects. For a master stands its attribute's name,
// which a Plan looks up only if the weight has half precision.
inline Rows rows_of_groups(const Viewer& viewer, nb::list groups, nb::dict state, nb::handle master_name) {
  Rows found;
  found.rows.reserve(state.size());
  States states(state);
  std::vector<std::pair<nb::object, PyObject*>> pending;  // each row's state, and the keys to look up in it
  const nb::object grad_name = nb::steal(PyUnicode_InternFromString("grad"));
  for (nb::handle item : groups) {
    const auto group = nb::cast<nb::tuple>(item);
    const nb::object given = group[1];
    const nb::list params = nb::isinstance<nb::list>(given) ? nb::borrow<nb::list>(given) : nb::list(given);
    const auto keys = nb::cast<nb::tuple>(group[2]);
    const nb::object hyper = group[0];
    if (keys.size() != kFields - kStep) throw nb::type_error("a group names four keys");
    const bool stateless = nb::handle(keys[kFirst - kStep]).is_none();
    for (size_t i = 0; i < params.size(); ++i) {
      for (int depth = 0; depth < Viewer::depths; ++depth)
        if (const size_t ahead = i + kAhead * (Viewer::depths - depth); ahead < params.size())
          viewer.foresee(PyList_GET_ITEM(params.ptr(), ahead), depth, Viewer::kAutograd);
      const nb::object p = params[i], grad = nb::getattr(p, grad_name);
      PyObject* own = states.of(p.ptr(), !grad.is_none() && !stateless);
      if (grad.is_none()) continue;
      found.add(hyper, p, grad)[kMaster] = master_name.ptr();
      pending.emplace_back(nb::borrow(own), keys.ptr());
    }
  }
  for (size_t i = 0; i < pending.size(); ++i) {
    if (const size_t ahead = i + 8 * kAhead; ahead < pending.size()) prefetch(pending[ahead].first.ptr());
    if (const size_t ahead = i + 4 * kAhead; ahead < pending.size()) foresee_items(pending[ahead].first);
    const auto& [own, keys] = pending[i];
    for (int field = kStep; field < kFields; ++field) {
      PyObject* key = PyTuple_GET_ITEM(keys, field - kStep);
      if (key == Py_None) continue;
      PyObject* value = own && PyDict_Check(own.ptr()) ? PyDict_GetItem(own.ptr(), key) : nullptr;
      found.rows[i][field] = value && value != Py_None ? value : Py_False;
    }
  }
  return found;
}

}  // namespace pp
