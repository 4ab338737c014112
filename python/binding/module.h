// What the files of nybble._core share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "cli/cli.h"
#include "nybble/linear.h"
#include "support/fail.h"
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

inline void* host_bytes(nb::handle tensor, const char* role, size_t bytes) {
  const TensorView view(tensor, role);
  if (view.device().is_cuda()) fail("expected {} in host memory", role);
  return view.bytes(bytes);
}

template <class T>
nb::bytearray bytes_of(const std::vector<T>& values) {
  return nb::bytearray(values.data(), values.size() * sizeof(T));
}

/// Errors about the input print as one line; anything else keeps its traceback.
template <class... Values>
nb::object call_for_cli(const nb::callable& function, const Values&... values) {
  try {
    return function(values...);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError) && !error.matches(PyExc_OSError)) throw;
    throw Error(nb::str(error.value()).c_str());
  }
}

inline WeightShape shape_of(const ShapeTuple& shape) {
  return {parse_format(std::get<0>(shape)), std::get<1>(shape), std::get<2>(shape)};
}

void bind_checkpoints(nb::module_& m);
void bind_fused(nb::module_& m);
void bind_quantize(nb::module_& m);

/// Has Python carry out its part of a plan.
Prepared prepare(const nb::callable& function, const cli::QuantizeRequest& request, Plan& plan);

}  // namespace nybble::python
