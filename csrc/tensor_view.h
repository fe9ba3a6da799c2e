// Looks at a torch tensor through DLPack's C exchange API, a stable ABI that needs no linking.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "table.h"

namespace pp {

namespace nb = nanobind;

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
  Viewer(nb::handle tensor_type, nb::handle parameter_type)
      : tensor_type_(tensor_type.ptr()), parameter_type_(parameter_type.ptr()) {
    const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    api_ = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api_) throw nb::python_error();
    if (api_->major != 1 || !api_->view) throw std::runtime_error("torch's DLPack API is not version 1");
  }

  // The view's type stays `other` unless this is a tensor on the device that the kernels can read.
  View operator()(PyObject* object, std::pair<int, int> device) const {
    View view;
    const PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type != tensor_type_ && type != parameter_type_) return view;
    if (api_->view(object, &view.raw) != 0) {
      PyErr_Clear();  // sparse, meta and other tensors without plain storage
      return view;
    }
    const auto& raw = view.raw;
    if (std::pair<int, int>(raw.device.device_type, raw.device.device_id) != device) return view;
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
  struct Exchange {  // the start of DLPackExchangeAPI
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*view)(void* object, nb::dlpack::dltensor* out);
  };
  const Exchange* api_;
  PyObject *tensor_type_, *parameter_type_;
};

}  // namespace pp
