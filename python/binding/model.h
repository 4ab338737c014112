// A model's sublayers, read from the dataclasses of nybble/_runtime/spec.py.
#pragma once

#include "nybble/model.h"
#include "values.h"

namespace nybble::python {

/// It keeps alive all that it points to.
struct ModelValue {
  std::vector<Sublayer> sublayers;
  Norm final_norm;
  Place place;
  DType dtype;
  int64_t positions = INT32_MAX, sequences = INT32_MAX,
          rows = INT32_MAX;  // How many the rotary tables serve.

  /// For Call::reads().
  std::vector<std::pair<PackedWeight, ActivationOptions>> weights;

  /// Every address and setting. Two models with the same one make the same launches.
  std::string signature;
  std::vector<nb::object> held;
};

/// `convert` gives a Projection for a layer, and an ExpertsLayer for a module of experts.
ModelValue read_model(const nb::sequence& sublayers, nb::handle final_norm, const nb::dict& rotary,
                      const TorchTensor& like, const nb::callable& convert);

}  // namespace nybble::python
