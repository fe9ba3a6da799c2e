// The Python bindings, for precision_plugin._kernels. Device memory comes as addresses.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bind/launches.h"

using namespace pp;

namespace {

template <class T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

struct KnownRule {
  int index;
  size_t settings;
};

KnownRule find_rule(const std::string& name) {
  std::optional<KnownRule> found;
  for_each(Rules{}, [&](int index, auto rule) {
    if (name == rule.name) found = KnownRule{index, sizeof(typename decltype(rule)::Settings) / sizeof(double)};
  });
  if (!found) throw std::invalid_argument("the rule '" + name + "' is unknown; list it in csrc/rules/all.h");
  return *found;
}

struct Driver {
  CpuDriver* run;
};

// Those that this build holds and this processor can run, the fastest first.
nb::dict cpu_drivers() {
  nb::dict found;
#ifdef PP_HAS_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f")) found["avx512"] = Driver{avx512};
  if (has_avx2) found["avx2"] = Driver{avx2};
#endif
  found["portable"] = Driver{portable};
  return found;
}

void run_on_cpu(const Driver& driver, const Launches& launches, int threads) {
  // All or one: OpenMP ends and starts threads whenever a team's size differs from torch's.
  const int team = launches.values > 2 * kChunk ? threads : 1;
  for (const auto& launch : launches.all) driver.run(launch.kernel, launch.blocks, launch.argument, team);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // the chosen back ends live until the interpreter ends

  nb::class_<Viewer>(m, "Viewer")
      .def(nb::init<nb::handle, nb::set, std::pair<int, int>, nb::callable>())
      .def("plan_grads", [](const Viewer& viewer, nb::list grads) { return Plan(viewer, grads); })
      .def("plan_conversion",  // `at_random` is a seed and a count of steps, or None
           [](const Viewer& viewer, nb::handle values, nb::handle weight, nb::handle master,
              std::optional<std::pair<uint32_t, float>> at_random) {
             const auto counter = at_random ? std::optional(first_counter(at_random->first, at_random->second)) : std::nullopt;
             return Plan(viewer, values, weight, master, counter);
           },
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("coding",
           [](const Viewer& viewer, const std::string& step, nb::handle values, uintptr_t codes, uintptr_t ranges, uintptr_t columns) {
             const auto task = step == "survey" ? KernelId::survey : step == "encode" ? KernelId::encode : KernelId::decode;
             return coding(task, viewer.plain(values), pointer<uint8_t>(codes), pointer<uint32_t>(ranges), pointer<float>(columns));
           })
      .def("plan_step", [](const Viewer& viewer, const std::string& name, nb::list groups, nb::dict state, nb::str master) {
        const KnownRule rule = find_rule(name);
        return Plan(viewer, rule.index, rule.settings, groups, state, master);
      });

  nb::class_<Plan>(m, "Plan")
      .def_ro("rejected", &Plan::rejected)
      .def_ro("weights", &Plan::weights)
      .def("__len__", &Plan::size)
      .def("group_of", &Plan::group_of)
      .def_prop_ro("has_float16_grad", &Plan::has_float16_grad)
      .def_prop_ro("table_bytes", &Plan::table_bytes)
      .def_prop_ro("block_bytes", &Plan::block_bytes)
      .def("copy_table", [](const Plan& plan, uintptr_t to) { plan.copy_table(pointer<void>(to)); })
      .def("send_table",  // calls launch(kernel, blocks, parameters) for each parcel
           [](const Plan& plan, uintptr_t block, nb::callable launch) {
             for (auto& parcel : parcels(plan, pointer<uint64_t>(block))) launch("Parcel", parcel.blocks, parcel.parameters());
           })
      .def("conversion",
           [](const Plan& plan, uintptr_t block, bool joins) { return conversion(plan, plan.job(pointer<char>(block), {}), joins); })
      .def("pass_one",  // the rows' sums follow the total, if they are wanted
           [](const Plan& plan, uintptr_t block, uintptr_t total, bool rows, double unscale, uintptr_t factor) {
             Job job = plan.job(pointer<char>(block), {nullptr, nullptr, nullptr, pointer<float>(factor), unscale, 0, 0, false});
             job.total = pointer<Sums>(total);
             if (rows) job.per_row = job.total + 1;
             return pass_one(plan, job);
           })
      .def("pass_two", [](const Plan& plan, uintptr_t block, uintptr_t measured, uintptr_t grad_scale, uintptr_t found_inf,
                          double unscale, double max_norm, float max_value, bool write_grads) {
        return pass_two(plan, plan.job(pointer<char>(block), {pointer<Sums>(measured), pointer<float>(grad_scale),
                                                              pointer<float>(found_inf), nullptr, unscale, max_norm,
                                                              max_value, write_grads}));
      });

  nb::class_<Launches>(m, "Launches").def("each", [](Launches& launches, nb::callable launch) {
    for (auto& one : launches.all) launch(name_of(one.kernel), one.blocks, one.parameters());
  });

  nb::class_<Driver>(m, "Driver").def("run", run_on_cpu, nb::call_guard<nb::gil_scoped_release>());

  m.def("cpu_drivers", cpu_drivers);
  m.def("shared_kernels", shared_kernels);
  m.def("kernels_of", [](const std::string& rule, bool coded) { return kernels_of(find_rule(rule).index, coded); });
  m.attr("THREADS") = kThreads;
  m.attr("PARCEL_BYTES") = sizeof(Parcel::words);
  // For NVRTC, which must lay these out as this compiler did.
  m.attr("SIZES") = nb::make_tuple(std::pair("Job", sizeof(Job)), std::pair("Entry", sizeof(Entry)),
                                   std::pair("Group", sizeof(Group)), std::pair("Parcel", sizeof(Parcel)));
}
