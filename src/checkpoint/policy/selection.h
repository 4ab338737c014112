// Which layers are quantised, and why the others are not. It is the same for a file's tensors and for a
// model's modules.
#pragma once

#include "checkpoint/models/families.h"
#include "checkpoint/policy/policy.h"

namespace nybble {

struct Candidate {
  std::vector<std::string> names;  // Its own, and then any other by which the user may ignore it.
  int64_t rows, cols;
  bool is_block = false;        // All of a block's experts, with the sizes of down.
  std::string why_unsupported;  // What only the caller can see.
};

struct Choice {
  Recipe recipe;
  std::string why_kept;  // Empty if it is quantised.
};

/// `ignore` holds shell patterns. Without a `family`, names such as `lm_head` reserve nothing. Throws for a
/// pattern that matches no candidate and none of `other_names`, and for a recipe that does not suit its
/// layer.
std::vector<Choice> select_layers(const std::vector<Candidate>& candidates, const Policy& policy,
                                  const std::vector<std::string>& ignore, const std::optional<Family>& family,
                                  const std::vector<std::string>& other_names = {});

}  // namespace nybble
