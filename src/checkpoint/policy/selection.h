// Which layers are quantised, and why the others are not. It is the same for a file's tensors and for a
// model's modules.
#pragma once

#include "checkpoint/policy/policy.h"

namespace nybble {

/// How a checkpoint holds a block's gate and up, if they are stacks of experts.
enum class Stacking : uint8_t { none, apart, halves, interleaved };

struct Candidate {
  std::vector<std::string> names;  // Its own, and then any other by which the user may ignore it.
  int64_t rows, cols;              // For stacks, those of down.
  Stacking stacking = Stacking::none;
  bool is_expert = false;
  bool goes_by_name = true;     // Whether a name such as `lm_head` reserves it.
  std::string why_unsupported;  // What only the caller can see.
};

struct Choice {
  Recipe recipe;
  std::string why_kept;  // Empty if it is quantised.
};

/// `ignore` holds shell patterns. Throws for one that matches no candidate and none of `other_names`, and for
/// a recipe that does not suit its layer.
std::vector<Choice> select_layers(const std::vector<Candidate>& candidates, const Policy& policy,
                                  const std::vector<std::string>& ignore,
                                  const std::vector<std::string>& other_names = {});

}  // namespace nybble
