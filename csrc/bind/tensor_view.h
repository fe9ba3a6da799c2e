// Looks at a torch tensor through DLPack's C exchange API, a stable ABI that needs no linking.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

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

  // From the first element to the end of the last, gaps included.
  int64_t bytes_spanned() const {
    int64_t last = 0;
    for (int dim = 0; size && dim < raw.ndim; ++dim) last += (raw.shape[dim] - 1) * raw.strides[dim];
    return size ? (last + 1) * (raw.dtype.bits / 8) : 0;
  }

  // Whether the elements fill one block of memory, in any order of the dimensions.
  bool dense() const {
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
  // Subclasses may keep their values elsewhere, so only the exact types in `plain_types` are looked into.
  // `local` gives the tensor that a subclass holds its values in, where that is known.
  Viewer(nb::handle tensor_type, nb::set plain_types, std::pair<int, int> device, nb::callable local)
      : tensor_type_(tensor_type.ptr()), plain_types_(plain_types), device_(device), local_(local) {
    const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
    api_ = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api_) throw nb::python_error();
    if (api_->major != 1 || !api_->view) throw std::runtime_error("torch's DLPack API is not version 1");
  }

  // The view's type stays `other` unless this is a tensor on the device that the kernels can read.
  View plain(nb::handle object) const {
    View view;
    if (!is_plain(object)) return view;
    if (api_->view(object.ptr(), &view.raw) != 0) {
      PyErr_Clear();  // sparse, meta and other tensors without plain storage
      return view;
    }
    const auto& raw = view.raw;
    if (std::pair<int, int>(raw.device.device_type, raw.device.device_id) != device_) return view;
    if (raw.ndim && !raw.strides) return view;
    int64_t size = 1;
    for (int dim = 0; dim < raw.ndim; ++dim) size *= raw.shape[dim];
    if (size && !raw.data) return view;
    view.size = size;
    if (raw.dtype == nb::dtype<float>()) view.type = Dtype::f32;
    if (raw.dtype == nb::dtype<uint8_t>()) view.type = Dtype::u8;
    if (raw.dtype == nb::dtype<int16_t>()) view.type = Dtype::i16;
    if (raw.dtype.bits == 16 && raw.dtype.code == uint8_t(nb::dlpack::dtype_code::Float)) view.type = Dtype::f16;
    if (raw.dtype.bits == 16 && raw.dtype.code == uint8_t(nb::dlpack::dtype_code::Bfloat)) view.type = Dtype::bf16;
    return view;
  }

  View plain_or_local(nb::handle object) const { return is_plain(object) ? plain(object) : plain(local_(object)); }

  // A view such as `z.conj().imag` holds the negatives of its values, of which DLPack says nothing.
  bool is_negated(nb::handle tensor) const { return tensor.attr(is_neg_)().ptr() == Py_True; }

 private:
  bool is_plain(nb::handle object) const {
    return object.type().ptr() == tensor_type_ || plain_types_.contains(object.type());
  }

  struct Exchange {  // the start of DLPackExchangeAPI
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*view)(void* object, nb::dlpack::dltensor* out);
  };
  const Exchange* api_;
  PyObject* tensor_type_;
  nb::set plain_types_;
  std::pair<int, int> device_;
  nb::callable local_;
  nb::object is_neg_ = nb::steal(PyUnicode_InternFromString("is_neg"));
};

}  // namespace pp
