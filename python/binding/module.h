// What the files of nybble._core share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "nybble/weight.h"
#include "tensor.h"

namespace nybble::python {

namespace nb = nanobind;

using ShapeTuple = std::tuple<std::string_view, int64_t, int64_t>;
using Arrays = std::tuple<nb::handle, nb::handle, nb::handle>;  // Codes, block scales and row scales.

inline WeightShape shape_of(const ShapeTuple& shape) {
  return {parse_format(std::get<0>(shape)), std::get<1>(shape), std::get<2>(shape)};
}

void bind_checkpoints(nb::module_& m);

}  // namespace nybble::python
