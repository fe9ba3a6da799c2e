// The Python bindings. precision_plugin._kernels.native is their only caller.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "plan.h"

namespace nb = nanobind;
using namespace pp;

namespace {

using Place = std::tuple<int, int, uintptr_t>;  // device index, threads, stream

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

Driver::Place unpack(Place place) {
  return {std::get<0>(place), std::get<1>(place), pointer<void>(std::get<2>(place))};
}

// The drivers that this build holds and this processor can run, the fastest CPU one first.
nb::dict drivers() {
  nb::dict found;
  const auto add = [&](const char* name, const Driver& driver) {
    found[name] = nb::cast(&driver, nb::rv_policy::reference);
  };
#ifdef PP_HAS_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f")) add("avx512", avx512);
  if (has_avx2) add("avx2", avx2);
#endif
  add("portable", portable);
#ifdef PP_HAS_CUDA
  add("cuda", cuda);
#endif
  return found;
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // the chosen back ends live until the interpreter ends
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<Viewer>(m, "Viewer")
      .def(nb::init<nb::handle, nb::handle, std::pair<int, int>, nb::handle, std::pair<uintptr_t, uintptr_t>>())
      .def("plan", [](const Viewer& viewer, int rule, nb::list items) {
        return Plan(viewer, Rule(rule), Rule(rule) == Rule::measure ? rows_of_grads(items) : rows_of_tuples(items));
      })
      .def("plan_groups", [](const Viewer& viewer, int rule, nb::list groups, nb::dict state, nb::str master_name) {
        return Plan(viewer, Rule(rule), rows_of_groups(viewer, groups, state, master_name));
      });

  nb::class_<Plan>(m, "Plan")
      .def_ro("rejected", &Plan::rejected)
      .def_ro("grads", &Plan::grads)
      .def_ro("weights", &Plan::weights)
      .def("__len__", [](const Plan& plan) { return plan.entries.size(); })
      .def("threads", &Plan::threads)
      .def_rw("on_device", &Plan::on_device)
      .def_prop_ro("table_bytes", &Plan::table_bytes)
      .def_prop_ro("device_bytes", &Plan::device_bytes)
      .def("copy_table", [](const Plan& plan, uintptr_t to) {
        std::copy(plan.entries.begin(), plan.entries.end(), pointer<Entry>(to));
      });

  nb::class_<Driver>(m, "Driver")
      .def("measure",
           [](const Driver& driver, Place place, Plan& plan, uintptr_t copy, uintptr_t sums, bool rows, float factor) {
             Sums* total = pointer<Sums>(sums);
             driver.measure(unpack(place), plan.table(pointer<Entry>(copy), total, rows ? total + 1 : nullptr), factor);
           },
           Unlocked())
      .def("update",
           [](const Driver& driver, Place place, Plan& plan, uintptr_t copy, uintptr_t measured, uintptr_t grad_scale,
              uintptr_t found_inf, double unscale, double max_norm, float max_value, bool write_grads) {
             if (max_norm > 0 && !measured) throw std::invalid_argument("clipping by norm needs pass one");
             driver.update(unpack(place), plan.table(pointer<Entry>(copy), nullptr, nullptr), plan.rule,
                           {pointer<Sums>(measured), pointer<float>(grad_scale), pointer<float>(found_inf),
                            unscale, max_norm, max_value, write_grads});
           },
           Unlocked())
      .def("upload", [](const Driver& driver, Place place, const Plan& plan, uintptr_t table) {
        if (!driver.upload) throw std::invalid_argument("this driver reads the table where it is");
        driver.upload(unpack(place), plan.entries.data(), pointer<Entry>(table), int64_t(plan.entries.size()));
      });

  m.def("drivers", drivers);
  m.attr("ARGUMENT_BYTES") = kArgumentBytes;
}
