// Device memory is host memory, so a CPU kernel can work on it in place, through a CPU tensor over the same bytes.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

#include "runtime.h"

namespace simulated {

using at::Tensor;

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

Tensor sparse_like(const Tensor& other, const Tensor& indices, const Tensor& values) {
  return at::_sparse_coo_tensor_with_dims_and_tensors(other.sparse_dim(), other.dense_dim(), other.sizes(), indices, values,
                                                      values.options().layout(at::kSparse), other.is_coalesced());
}

// The views of one operator's tensors. The operator must have begun its work.
class HostViews {
 public:
  Tensor view(const Tensor& tensor, bool written) {
    if (!tensor.defined() || !tensor.is_cuda()) return tensor;
    Tensor host = tensor.is_sparse() ? sparse_like(tensor, view(tensor._indices(), false), view(tensor._values(), written))
                                     : dense_view(tensor, written);
    pairs_.push_back({tensor, host, written});
    return host;
  }

  // A kernel may have resized its output, or replaced the parts of a sparse one.
  void write_back() {
    for (const auto [tensor, host, written] : std::vector(pairs_)) {
      if (!written || (!tensor.is_sparse() && host.const_data_ptr() == tensor.const_data_ptr() &&
                       host.sizes() == tensor.sizes() && host.strides() == tensor.strides()))
        continue;
      if (tensor.is_sparse()) tensor.copy_(copy_to_device(host));
      else tensor.set_(copy_to_device(host));
    }
  }

  // For a result of the kernel.
  Tensor on_device(const Tensor& host) {
    for (const Pair& pair : pairs_)
      if (pair.host.is_same(host)) return pair.tensor;
    return host.defined() ? copy_to_device(host) : host;
  }

 private:
  struct Pair {
    Tensor tensor, host;
    bool written;
  };
  std::vector<Pair> pairs_;
  std::map<void*, c10::Storage> storages_;  // shared as on the device, so that torch sees which tensors overlap

  Tensor dense_view(const Tensor& tensor, bool written) {
    void* address = tensor.storage().mutable_data();
    use(uint64_t(address), written);
    c10::Storage& storage = storages_[address];
    if (!storage || !address) {  // it keeps the device's alive, since a collective goes on after its operator
      const auto let_go = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
      c10::DataPtr bytes(address, new c10::Storage(tensor.storage()), let_go, at::kCPU);
      storage = c10::Storage({}, tensor.storage().nbytes(), std::move(bytes), c10::GetCPUAllocator(), true);
    }
    Tensor host = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), c10::DispatchKey::CPU, tensor.dtype());
    host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    host._set_conj(tensor.is_conj());
    host._set_neg(tensor.is_neg());
    return host;
  }

  static Tensor copy_to_device(const Tensor& host) {
    if (host.is_sparse()) return sparse_like(host, copy_to_device(host._indices()), copy_to_device(host._values()));
    const Tensor source = host._is_zerotensor() ? host.clone() : host.resolve_conj().resolve_neg();  // that has no memory
    const Tensor tensor = empty_strided(source.sizes(), source.strides(), source.scalar_type());
    if (source.numel()) memcpy(tensor.data_ptr(), source.const_data_ptr(), tensor.storage().nbytes());
    use(uint64_t(tensor.data_ptr()), true);
    return tensor;
  }
};

}  // namespace simulated
