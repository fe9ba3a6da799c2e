// torch's operators on the simulated device. Each runs its CPU kernel, under the rules of a GPU: operands share a
// device, and the host waits wherever it needs a value.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "host_views.h"

namespace simulated {
namespace {

using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;
using Names = std::set<std::string>;

// Their CPU kernels only rearrange tensors, or call other operators, so they take the device's tensors as they are.
const Names any_device = {
    "aten::resize_", "aten::set_", "aten::is_set_to", "aten::native_dropout", "aten::sparse_dim", "aten::dense_dim",
    "aten::_nnz", "aten::is_coalesced", "aten::_coalesced_", "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::sparse_resize_", "aten::sparse_resize_and_clear_",
    "aten::resize_as_sparse_", "aten::copy_sparse_to_sparse_", "aten::empty", "aten::empty_like", "aten::copy_"};

// The host needs a value to return, or to size the result by.
const Names waiting = {"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
                       "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
                       "aten::bincount", "aten::repeat_interleave", "aten::_coalesce", "aten::_to_sparse"};

// A GPU takes a whole list at once. torch's kernel for any device would read scalar tensors to the host.
bool takes_lists(const std::string& name) { return name.starts_with("aten::_foreach_") && name != "aten::_foreach_copy_"; }

// Applies `change` to a tensor, or to each in a list.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

void begin_operator(const char* name) {
  TORCH_CHECK(!capturing, "the simulated device captures launches of the driver only, and not ", name);
  begin_work(current_stream, name);
}

// Refuses an operand on the CPU, and says whether the operand makes the host wait.
bool check_operand(const std::string& name, const c10::Argument& argument, const Tensor& tensor, bool written) {
  if (argument.name() == "indices" && name.find("index") != std::string::npos)
    return !tensor.is_cuda() || tensor.scalar_type() == at::kBool;
  TORCH_CHECK(tensor.is_cuda() || (tensor.dim() == 0 && !written), "Expected all tensors to be on the same device, but ",
              argument.name(), " of ", name, " is on ", tensor.device());
  return false;
}

// With `widened`, tensors of that dtype are float32 for the kernel.
void run_on_host(const OperatorHandle& op, Stack* stack, std::optional<at::ScalarType> widened) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::FunctionSchema& schema = op.schema();
  begin_operator(schema.name().c_str());
  HostViews views;
  bool waits = waiting.contains(schema.name()), is_sparse = false;
  auto value = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    const bool written = argument.alias_info() && argument.alias_info()->isWrite(), in_list = value->isList();
    if (value->isDevice()) *value = c10::Device(at::kCPU);
    if (value->isNone() && argument.name() == "generator") *value = generator;
    *value = map_tensors(*value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      waits |= check_operand(schema.name(), argument, tensor, written);
      is_sparse |= tensor.is_sparse();
      if (written && in_list && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();  // autograd does not
      const Tensor host = views.view(tensor, written);
      return widened == host.scalar_type() ? host.to(at::kFloat) : host;
    });
    ++value;
  }
  if (waits) synchronize(record(current_stream));
  op.redispatchBoxed(c10::DispatchKeySet(is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU), stack);
  views.write_back();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = map_tensors(*result, [&](const Tensor& host) {
      return views.on_device(widened && host.defined() ? host.to(*widened) : host);
    });
}

void run_on_host(const OperatorHandle& op, Stack* stack) { run_on_host(op, stack, std::nullopt); }

template <DispatchKey key>
void run_in_place(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

// A copy to the host that does not block arrives only when the host has waited for it. Until then it reads as NaN.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  begin_operator("aten::copy_");
  HostViews views;
  const Tensor target = views.view(to, true), source = views.view(from, false);
  if (to.is_cpu() && non_blocking) {
    const Tensor later = to.variable_data(), values = source.clone();
    if (later.is_floating_point()) later.fill_(NAN);
    when_host_has_waited_for(record(current_stream), [later, values] {
      const c10::InferenceMode mode(later.is_inference());
      later.copy_(values);
    });
    return to;
  }
  if (to.is_cuda() != from.is_cuda() && !non_blocking && to.numel()) synchronize(record(current_stream));
  target.copy_(source);
  return to;
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_with_strides(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                          std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return empty_strided(sizes, strides, c10::dtype_or_default(dtype));
}

// Only CUDA's kernels take half values to float32 results, with `half_to_float`, and the gradient back again.
void softmax(const OperatorHandle& op, Stack* stack) {
  if (IValue& input = stack->end()[-3]; std::exchange(stack->back(), false).toBool()) input = input.toTensor().to(at::kFloat);
  run_on_host(op, stack);
}

void softmax_backward(const OperatorHandle& op, Stack* stack) {
  const at::ScalarType dtype = std::exchange(stack->back(), stack->end()[-4].toTensor().scalar_type()).toScalarType();
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

// As a tensor core does: sum in float32, and round once. The CPU's half kernels would also take 20 times as long.
void product(const OperatorHandle& op, Stack* stack) {
  std::set<at::ScalarType> dtypes;
  const auto arguments = stack->end() - op.schema().arguments().size();
  for (auto value = arguments; value != stack->end(); ++value)
    if (value->isTensor() && value->toTensor().defined()) dtypes.insert(value->toTensor().scalar_type());
  const bool is_half = dtypes.size() == 1 && c10::isReducedFloatingType(*dtypes.begin());
  run_on_host(op, stack, is_half ? *dtypes.begin() : std::optional<at::ScalarType>());
}

// For more than 3,072 indices, CUDA's kernel sums in float32 too.
void embedding_backward(const OperatorHandle& op, Stack* stack) {
  const at::ScalarType dtype = stack->end()[-5].toTensor().scalar_type();
  const bool is_widened = c10::isReducedFloatingType(dtype) && stack->end()[-4].toTensor().numel() > 3072;
  run_on_host(op, stack, is_widened ? dtype : std::optional<at::ScalarType>());
}

// Only the CPU's kernels take a half input beside float32 weights.
void norm_of_one_dtype(const OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
  for (const IValue& value : arguments)
    if (value.isTensor() && value.toTensor().defined())
      TORCH_CHECK(value.toTensor().scalar_type() == dtype, "expected scalar type ", dtype, " but found ",
                  value.toTensor().scalar_type());
  run_on_host(op, stack);
}

template <void (*kernel)(const OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

void register_special_kernels(torch::Library& library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_with_strides);
  library.impl("copy_", copy);
  library.impl("record_stream", [](Tensor&, c10::Stream) {});
  for (const char* name : {"_softmax", "_log_softmax"}) library.impl(name, boxed<softmax>());
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"})
    library.impl(name, boxed<softmax_backward>());
  for (const char* name : {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"})
    library.impl(name, boxed<product>());
  library.impl("embedding_dense_backward", boxed<embedding_backward>());
  for (const char* name : {"native_layer_norm", "native_group_norm"}) library.impl(name, boxed<norm_of_one_dtype>());
}

// Collectives have a kernel for CUDA, but a CPU build of gloo cannot serve it.
bool is_to_be_mirrored(const OperatorHandle& op, DispatchKey key) {
  const std::string& name = op.schema().name();
  return name.starts_with("c10d::") || (name.starts_with("aten::") && !op.hasKernelForDispatchKey(key));
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Gives `key` a kernel for each operator that has one for `cpu_key`.
template <DispatchKey cpu_key>
void mirror(DispatchKey key) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !is_to_be_mirrored(*op, key)) continue;
    if (!op->hasKernelForDispatchKey(cpu_key) && !(key == DispatchKey::CUDA && takes_lists(name.name))) continue;
    const auto& returns = op->schema().returns();
    const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    const bool as_it_is = is_view || any_device.contains(name.name);
    auto kernel = as_it_is ? c10::KernelFunction::makeFromBoxedFunction<run_in_place<cpu_key>>()
                           : c10::KernelFunction::makeFromBoxedFunction<run_on_host>();
    new c10::RegistrationHandleRAII(dispatcher.registerImpl(name, key, kernel, std::nullopt, nullptr, "simulated device"));
  }
}

}  // namespace

// Python calls this once torch is imported. The kernels stay for good.
extern "C" void register_operators(c10::GeneratorImpl* own_generator) {
  generator = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(own_generator));
  Silence silence;  // about kernels that are replaced
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  register_special_kernels(*new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__));
  mirror<DispatchKey::CPU>(DispatchKey::CUDA);
  mirror<DispatchKey::SparseCPU>(DispatchKey::SparseCUDA);
}

}  // namespace simulated
