// A view of a torch.Tensor through DLPack, so that the binding links no torch and fits any version of it.
#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "nybble/types.h"

namespace nybble::python {

/// DLPack's DLTensor.
struct DlTensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

/// Valid while the tensor is. Throws unless that is contiguous, and on the CPU or a CUDA GPU.
class TensorView {
 public:
  /// If `as_matrix`, it may also be two-dimensional with gaps between its rows.
  TensorView(nanobind::handle tensor, const char* role, bool as_matrix = false);

  /// With torch's current stream.
  Device device() const;
  void expect_device_of(const TensorView& other) const;

  /// All leading dimensions become rows.
  MutableMatrix matrix() const;

  /// The data, if it is exactly this many bytes.
  void* bytes(size_t expected) const;
  size_t size_in_bytes() const;

 private:
  void* data() const { return static_cast<char*>(dl_.data) + dl_.byte_offset; }
  int64_t elements() const;
  std::string device_name() const;

  const char* role_;
  DlTensor dl_{};
  int64_t row_stride_ = 0;    // Zero if it is contiguous.
  nanobind::object capsule_;  // Only without the exchange API.
};

/// Finds torch's DLPack exchange API, unless told to use capsules as torch before 2.10 must.
/// Returns whether the exchange API is in use.
bool attach_torch(nanobind::handle module, bool allow_exchange_api);

}  // namespace nybble::python
