// What `quantize` is to do with each tensor of a plain checkpoint.
#pragma once

#include "checkpoint/dialects/dialect.h"
#include "checkpoint/policy/policy.h"
#include "checkpoint/read/checkpoint.h"

namespace nybble {

struct PlannedLayer {
  Layer form;  // Its module in the source, its sizes, and how a stack is held. No parts.
  Recipe recipe;

  /// The layer that the recipe makes, with no codes and with zeros for its other parts.
  Layer outline() const;

  /// What it takes in a checkpoint, without its bias.
  size_t stored_bytes() const;
};

struct Plan {
  std::vector<PlannedLayer> layers;
  std::map<std::string, std::vector<std::string>> kept;  // Matrices left as they are, by reason.
};

/// `ignore` holds shell patterns of modules to leave. Throws if the dialect, unless that is empty, could not
/// hold a layer; and if layers that engines merge would differ, unless the dialect allows that.
Plan plan_quantization(const Checkpoint& source, const Policy& policy, const std::vector<std::string>& ignore,
                       const std::string& dialect);

}  // namespace nybble
