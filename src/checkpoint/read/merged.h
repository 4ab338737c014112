// Layers that engines run as one product have to agree. Where they do not, stock vLLM refuses the checkpoint
// or, for tensor scales, keeps one of them and computes with the wrong weights.
#pragma once

#include "checkpoint/layers/contents.h"

namespace nybble {

struct MergeConflict {
  std::string key;  // Of the group; see merge_key().
  std::string description;
};

/// One for each group whose members differ in their format, their activations or, where those are known yet,
/// their NVFP4 tensor scales.
std::vector<MergeConflict> merge_conflicts(const std::vector<Layer>& layers, const TensorMap& plain,
                                           const Family& family);

/// Throws for the first, with advice. Those whose keys are in `allowed`, which is sorted, pass.
void refuse_merge_conflicts(const std::vector<Layer>& layers, const TensorMap& plain, const Family& family,
                            const std::vector<std::string>& allowed = {});

}  // namespace nybble
