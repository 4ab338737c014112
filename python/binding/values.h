// The library's argument structs, as values that keep their tensors alive. Python knows each under the
// library's name.
#pragma once

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "nybble/experts.h"
#include "nybble/fused.h"
#include "signature.h"
#include "support/fail.h"
#include "tensor.h"

namespace nybble::python {

using namespace nanobind::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// These three look at their tensors only when they are used, so they may be on the meta device, or be stacks
// of experts.

struct WeightValue {
  WeightShape shape;
  TorchTensor codes, block_scales, row_scales;
  bool divide = false;

  static WeightValue empty(const WeightShape& shape, nb::handle device);
  MutableWeight beside(const Place& other) const;
};

struct PackedWeightValue {
  WeightShape shape;
  TorchTensor data;
  int spread = 0;

  PackedWeight beside(const Place& other, int64_t matrices = 1) const;
};

struct TransformValue {
  TorchTensor data;
  Transform geometry;  // Without its pointer.

  Transform beside(const Place& other) const;
};

struct NormValue {
  TorchTensor weight;
  float epsilon;
  NormStyle style;
};

Norm norm_beside(const Place& other, const std::optional<NormValue>& norm);

/// It takes its tensors' addresses once, when it is made.
struct ProjectionValue {
  Projection projection;
  Place place;
  std::array<nb::object, 6> tensors;
};

struct StackValue {
  PackedWeightValue weight;
  MaybeTensor bias;
};

struct ExpertsValue {
  std::optional<StackValue> gate;
  StackValue up, down;
  Gating gating;
  ActivationOptions activations;
  MaybeTensor input_scales;

  const float* scales_beside(const Place& other, int64_t experts) const {
    const size_t bytes = 2 * experts * sizeof(float);
    return input_scales
               ? static_cast<const float*>(bytes_beside(other, *input_scales, "the input scales", bytes))
               : nullptr;
  }
};

void bind_weights(nb::module_& m);
void bind_operations(nb::module_& m);
void bind_decoder(nb::module_& m);
void bind_choosing(nb::module_& m);
void bind_checkpoints(nb::module_& m);
void bind_policies(nb::module_& m);
void bind_commands(nb::module_& m);

}  // namespace nybble::python
