// Looks at a torch tensor through DLPack's C exchange API, a stable ABI that needs no linking.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "prefetch.h"
#include "table.h"

namespace pp {

namespace nb = nanobind;

constexpr size_t kAhead = 2;  // tensors between a prefetch and the use of what it fetched

struct View {
  nb::dlpack::dltensor raw;
  Dtype type = Dtype::other;
  int64_t size = 0;

  char* data() const { return static_cast<char*>(raw.data) + raw.byte_offset; }

  // Whether the elements fill one block of memory, in any order of the dimensions.
  bool dense() const {
    if (size == 0) return true;
    int64_t covered = 1;
    while (covered < size) {
      int dim = raw.ndim - 1;
      while (dim >= 0 && !(raw.shape[dim] > 1 && raw.strides[dim] == covered)) --dim;
      if (dim < 0) return false;
      covered *= raw.shape[dim];
    }
    return true;
  }

  bool laid_out_like(const View& other) const {
    if (raw.ndim != other.raw.ndim) return false;
    for (int dim = 0; dim < raw.ndim; ++dim) {
      if (raw.shape[dim] != other.raw.shape[dim]) return false;
      if (size && raw.shape[dim] > 1 && raw.strides[dim] != other.raw.strides[dim]) return false;
    }
    return true;
  }
};

class Viewer {
 public:
  // Subclasses may keep their values elsewhere, so only these two exact types are looked into.
  // `sample` is a tensor, and `parts` the addresses of its TensorImpl and its StorageImpl.
  Viewer(nb::handle tensor_type, nb::handle parameter_type, std::pair<int, int> device, nb::handle sample,
         std::pair<uintptr_t, uintptr_t> parts)
      : tensor_type_(tensor_type.ptr()), parameter_type_(parameter_type.ptr()), device_(device) {
    const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    api_ = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api_) throw nb::python_error();
    if (api_->major != 1 || !api_->view) throw std::runtime_error("torch's DLPack API is not version 1");
    to_impl_ = word_holding(parts.first, sample.ptr());
    if (to_impl_) to_storage_ = word_holding(parts.second, words(sample.ptr())[to_impl_]);
  }

  // A view follows pointers from the Python object to the TensorImpl and on to the StorageImpl.
  // With thousands of tensors each is a cache miss, unless it is asked for ahead, one depth at a time.
  // Reading `.grad` ends at the AutogradMeta instead, whose pointer is the word after the storage's.
  // Were that to change, the wrong address would only be prefetched, never read.
  static constexpr int depths = 3;
  enum Goal { kStorage, kAutograd };
  void foresee(PyObject* object, int depth, Goal goal) const {
    if (depth == 0) return prefetch(object);
    const void* impl = to_storage_ && is_plain(object) ? words(object)[to_impl_] : nullptr;
    if (!impl) return;
    if (depth == 1) return prefetch(impl, 4);
    prefetch(words(impl)[to_storage_ + (goal == kAutograd)], 2);
  }

  // The view's type stays `other` unless this is a tensor on the device that the kernels can read.
  View operator()(PyObject* object) const {
    View view;
    if (!is_plain(object)) return view;
    if (api_->view(object, &view.raw) != 0) {
      PyErr_Clear();  // sparse, meta and other tensors without plain storage
      return view;
    }
    const auto& raw = view.raw;
    if (std::pair<int, int>(raw.device.device_type, raw.device.device_id) != device_) return view;
    view.size = 1;
    for (int dim = 0; dim < raw.ndim; ++dim) view.size *= raw.shape[dim];
    if ((view.size && !raw.data) || (raw.ndim && !raw.strides)) return view;
    if (raw.dtype == nb::dtype<float>()) view.type = Dtype::f32;
    if (raw.dtype == nb::dtype<int16_t>()) view.type = Dtype::i16;
    if (raw.dtype.bits == 16 && raw.dtype.code == uint8_t(nb::dlpack::dtype_code::Float)) view.type = Dtype::f16;
    if (raw.dtype.bits == 16 && raw.dtype.code == uint8_t(nb::dlpack::dtype_code::Bfloat)) view.type = Dtype::bf16;
    return view;
  }

 private:
  static const void* const* words(const void* object) { return static_cast<const void* const*>(object); }

  // Which of an object's first words points at the address, or 0. Both objects searched are longer than that.
  static int word_holding(uintptr_t address, const void* object) {
    for (int word = 1; word < 5; ++word)
      if (reinterpret_cast<uintptr_t>(words(object)[word]) == address) return word;
    return 0;
  }

  bool is_plain(PyObject* object) const {
    const PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    return type == tensor_type_ || type == parameter_type_;
  }

  struct Exchange {  // the start of DLPackExchangeAPI
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*view)(void* object, nb::dlpack::dltensor* out);
  };
  const Exchange* api_;
  PyObject *tensor_type_, *parameter_type_;
  std::pair<int, int> device_;
  int to_impl_ = 0, to_storage_ = 0;
};

}  // namespace pp
