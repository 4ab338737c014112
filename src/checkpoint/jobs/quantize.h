// From plain weights, or quantised ones, to a new quantised checkpoint. An empty dialect means the first of
// the family's that loses nothing.
#pragma once

#include "checkpoint/policy/plan.h"
#include "checkpoint/write/rewrite.h"

namespace nybble {

/// The part of a plan that has been carried out elsewhere, because it needs PyTorch.
struct Prepared {
  std::map<std::string, Recipe> recipes;  // Those that a budget has changed.
  std::map<std::string, Layer> layers;    // By their modules in the plan, and without biases.
  std::vector<Tensor> changed;            // Norms and biases that have taken in channel scales.
  std::vector<LayerReport> reports;
  std::vector<std::string> notes, measurements;
  std::vector<const Checkpoint*> files;  // Those in which some of the layers lie.
};

/// The plan's other layers stream through in pieces.
RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination, const Plan& plan,
                                   const Prepared& prepared, const RewriteOptions& options);

RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination,
                                   const Policy& policy, const std::vector<std::string>& ignore,
                                   const RewriteOptions& options = {});

}  // namespace nybble
