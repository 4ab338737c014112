// PyTorch's tensors through DLPack, so that the binding links no PyTorch and fits any version of it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string>
#include <vector>

#include "nybble/types.h"

namespace nybble::python {

namespace nb = nanobind;

inline bool is_not_none(PyObject* object) { return object != Py_None; }

// These only name the types in the stubs. A TensorView checks its tensor, and has the better message.
class TorchTensor : public nb::object {
  NB_OBJECT_DEFAULT(TorchTensor, object, "torch.Tensor", is_not_none)
};
class TorchType : public nb::object {
  NB_OBJECT_DEFAULT(TorchType, object, "torch.dtype", is_not_none)
};
class TorchDevice : public nb::object {
  NB_OBJECT_DEFAULT(TorchDevice, object, "torch.device | str", is_not_none)
};

using MaybeTensor = std::optional<TorchTensor>;

/// For a type as safetensors spells it.
TorchType torch_type(std::string_view stored);

TorchTensor empty(const std::vector<int64_t>& shape, const TorchType& dtype, nb::handle device);
TorchTensor empty_on_cpu(const std::vector<int64_t>& shape, std::string_view stored);
TorchTensor contiguous(const TorchTensor& tensor);

/// Where an operand lies, for comparing with the others of its call.
struct Place {
  const char* role = "";
  int cuda_index = -1;

  void expect_beside(const Place& other) const;
};

/// A matrix may also be two-dimensional with gaps between its rows.
enum class Strides : uint8_t { contiguous, matrix, any };

/// Valid while the tensor is. Throws unless that has the layout, and is on the CPU or a CUDA GPU.
class TensorView {
 public:
  TensorView(nb::handle tensor, const char* role, Strides layout = Strides::contiguous);

  const Place& place() const { return place_; }

  /// With PyTorch's current stream.
  Device device() const;

  /// All leading dimensions become rows.
  MutableMatrix matrix() const;

  void* data() const { return static_cast<char*>(dl_.data) + dl_.byte_offset; }

  /// The data, if it is exactly this many bytes.
  void* bytes(size_t expected) const;
  size_t size_in_bytes() const;

  std::vector<int64_t> shape() const { return {dl_.shape, dl_.shape + dl_.ndim}; }
  std::vector<int64_t> strides() const { return {dl_.strides, dl_.strides + dl_.ndim}; }
  std::string stored_type() const;

 private:
  int64_t elements() const;

  Place place_;
  nb::dlpack::dltensor dl_;
  int64_t row_stride_ = 0;  // Zero if it is contiguous.
  nb::object capsule_;      // Only without the exchange API.
};

/// The data of a tensor that must be beside another operand, and exactly this many bytes.
void* bytes_beside(const Place& other, nb::handle tensor, const char* role, size_t bytes);
void* host_bytes(nb::handle tensor, const char* role, size_t bytes);

/// The same for a matrix. Empty if there is no tensor.
MutableMatrix matrix_beside(const Place& other, const MaybeTensor& tensor, const char* role);

/// PyTorch before 2.10 has only capsules, and this lets tests take that route. Returns whether the exchange
/// API is in use.
bool allow_exchange_api(bool allowed);

}  // namespace nybble::python
