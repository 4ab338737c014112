// From one dialect to another, or to plain weights.
#pragma once

#include "checkpoint/write/rewrite.h"

namespace nybble {

struct Conversion {
  std::optional<Format> format;  // For every layer. By default each keeps its own if the dialect has it.
  bool requantize = false;       // Whether what the dialect cannot hold may be rounded again, or dropped.
  bool or_others =
      false;  // Whether the family's dialects, or else nybble's, stand in for one that cannot hold it all.
};

RewriteSummary convert_checkpoint(const Checkpoint& source, const fs::path& destination,
                                  const Conversion& conversion = {}, const RewriteOptions& options = {});

/// Quantised layers become plain tensors, with transforms and corrections folded in.
RewriteSummary dequantize_checkpoint(const Checkpoint& source, const fs::path& destination, DType dtype,
                                     const RewriteOptions& options = {});

}  // namespace nybble
