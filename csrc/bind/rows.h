// Collects the Python objects of an optimizer's step. Nothing here looks inside a tensor.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "table.h"

namespace pp {

namespace nb = nanobind;

// The fields of _kernels.backend.Group.
constexpr int kLr = 0, kSettingsTuple = 1, kParams = 2, kKeys = 3, kScalar = 4, kCodes = 5, kSeeds = 6, kStochastic = 7;

// A parameter that has a gradient. The state is borrowed: null where the rule has none, None where it is missing.
struct Row {
  int32_t group;
  nb::object weight, grad;
  nb::handle step_and_state[1 + kStates], scalar;
  nb::handle codes;  // null unless the state has them
  uint32_t seed;
  bool stochastic;

  // Over thousands of tensors, each of these objects is a cache miss unless it is asked for ahead.
  void prefetch() const {
#ifdef __GNUC__
    for (nb::handle object : step_and_state) __builtin_prefetch(object.ptr());
#endif
  }
};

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
  }

  nb::dict all_;
  Py_ssize_t position_ = 0;
  PyObject *key_, *value_;
};

inline std::vector<Row> rows_of(nb::list groups, nb::dict state) {
  std::vector<Row> rows;
  rows.reserve(state.size());
  States states(state);
  const nb::object grad_name = nb::steal(PyUnicode_InternFromString("grad"));
  for (int32_t group = 0; group < int32_t(groups.size()); ++group) {
    const auto fields = nb::cast<nb::tuple>(groups[group]), keys = nb::cast<nb::tuple>(fields[kKeys]);
    if (keys.size() > 1 + kStates) throw nb::value_error("a rule has more state than a table can hold");
    const nb::object scalar = fields[kScalar], codes = fields[kCodes];
    const auto seeds = nb::cast<nb::dict>(fields[kSeeds]);
    const bool stochastic = nb::cast<bool>(fields[kStochastic]);
    for (nb::handle p : nb::object(fields[kParams])) {
      nb::object grad = nb::getattr(p, grad_name);
      PyObject* own = states.of(p.ptr(), !grad.is_none() && keys.size());
      if (grad.is_none()) continue;
      const auto find = [&](nb::handle key) {
        PyObject* value = own && !key.is_none() ? PyDict_GetItem(own, key.ptr()) : nullptr;
        return value || key.is_none() ? value : Py_None;
      };
      const uint32_t seed = seeds.size() ? nb::cast<uint32_t>(seeds[nb::int_(uintptr_t(p.ptr()))]) : 0;
      PyObject* coded = find(codes);
      Row& row = rows.emplace_back(
          Row{group, nb::borrow(p), std::move(grad), {}, find(scalar), coded == Py_None ? nullptr : coded, seed, stochastic});
      for (size_t slot = 0; slot < (row.codes ? 1 : keys.size()); ++slot) row.step_and_state[slot] = find(keys[slot]);
    }
  }
  return rows;
}

}  // namespace pp
