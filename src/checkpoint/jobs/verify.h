// What can be wrong with a checkpoint that opens.
#pragma once

#include "checkpoint/write/rewrite.h"

namespace nybble {

/// The checkpoint's own warnings, and what its tensor and input scales give away. It reads no codes.
std::vector<std::string> suspicions(const Checkpoint& checkpoint);

struct Verdict {
  std::vector<std::string> faults, warnings;
  std::vector<LayerError> layers;  // Against the original, worst first.
  std::vector<EngineVerdict> engines;
};

/// Reads every byte. The original, if not null, may be quantised too.
Verdict verify(const Checkpoint& given, const Checkpoint* given_original = nullptr,
               const RewriteOptions& options = {});

void sort_worst_first(std::vector<LayerError>& layers);

}  // namespace nybble
