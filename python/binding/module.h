// What the files of nybble._core share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "nybble/linear.h"
#include "tensor.h"

namespace nybble::python {

namespace nb = nanobind;

using ShapeTuple = std::tuple<std::string_view, int64_t, int64_t>;
using Arrays = std::tuple<nb::handle, nb::handle, nb::handle>;  // Codes, block scales and row scales.

using Rounding = std::tuple<std::string_view, float, int64_t>;   // Mode, scale and exact tokens.
using TransformTuple = std::tuple<int64_t, int64_t, bool, int>;  // A Transform, but for its data.

inline bool batch_invariant = false;  // For the process, like PyTorch's own switches. The GIL guards it.

inline ActivationOptions options_of(const Rounding& rounding) {
  return {parse_activations(std::get<0>(rounding)), std::get<1>(rounding), std::get<2>(rounding)};
}

inline void* bytes_beside(const TensorView& other, nb::handle tensor, const char* role, size_t bytes) {
  const TensorView view(tensor, role);
  view.expect_device_of(other);
  return view.bytes(bytes);
}

inline WeightShape shape_of(const ShapeTuple& shape) {
  return {parse_format(std::get<0>(shape)), std::get<1>(shape), std::get<2>(shape)};
}

void bind_checkpoints(nb::module_& m);
void bind_fused(nb::module_& m);

}  // namespace nybble::python
