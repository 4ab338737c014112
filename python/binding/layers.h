// Python's packed layers, as those of a checkpoint.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/layers/layer.h"
#include "module.h"

namespace nybble::python {

/// Mode, stored scale, whether that divides, and the small-M threshold.
using StoredActivations = std::tuple<std::string, std::optional<float>, bool, int64_t>;
using BlocksTuple = std::tuple<int64_t, bool, bool>;
using TensorTuple = std::tuple<std::string, std::string, Shape, nb::handle>;  // Name, type, shape and data.
/// The parts; then the block transforms of the input and the output.
using Extras = std::tuple<std::vector<TensorTuple>, BlocksTuple, BlocksTuple>;
/// The number of experts, whether the plain stack is transposed, and their input scales if they have any.
using Stacking = std::optional<std::tuple<int64_t, bool, std::vector<float>>>;
using LayerTuple = std::tuple<std::string, ShapeTuple, Arrays, bool, StoredActivations, Extras, Stacking>;

std::vector<Part> extra_parts();

/// Points into Python's tensors.
Layer with_extras(Layer layer, const Extras& extras);

/// Points into Python's tensors. Row scales that say nothing, or all say the same, shrink as dialects expect.
Layer layer_of(const LayerTuple& tuple);

}  // namespace nybble::python
