// What `quantize` is to do with each tensor of a checkpoint.
#pragma once

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/policy/policy.h"
#include "checkpoint/read/checkpoint.h"

namespace nybble {

struct PlannedLayer {
  Layer source;  // One matrix and its bias, with values and no codes. Stacks have been split.
  Recipe recipe;

  /// The layer that the recipe makes. It has the source's values in place of codes, and zeros for its other
  /// parts.
  Layer outline() const;

  /// What it takes in a checkpoint, without its bias.
  size_t stored_bytes() const;
};

struct Plan {
  std::vector<PlannedLayer> layers;
  std::vector<Layer> carried;  // The source's quantised layers that are left as they are.
  TensorMap plain;             // And its other tensors.
  std::map<std::string, std::vector<std::string>> kept;  // Matrices of those two kinds, by reason.
};

struct PlanOptions {
  std::vector<std::string> ignore;                 // Shell patterns of modules to leave.
  std::string dialect;                             // Empty if it is still to be chosen.
  std::map<std::string, std::string> unsupported;  // Why the model's class cannot run a module packed.
};

/// Throws if the dialect could not hold a layer; and if layers that engines merge would differ, unless the
/// dialect allows that.
Plan plan_quantization(const Checkpoint& source, const Policy& policy, const PlanOptions& options);

}  // namespace nybble
