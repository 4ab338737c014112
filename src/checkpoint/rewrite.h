// Writing a new checkpoint from an open one. Layers stream through in pieces, so memory stays small.
#pragma once

#include <functional>

#include "checkpoint/checkpoint.h"

namespace nybble {

struct RewriteOptions {
  size_t shard_bytes = 5'000'000'000;
  int64_t piece_elements = 1 << 24;
  std::function<void(size_t done, size_t total)> progress = [](size_t, size_t) {};  // In bytes of the source.
};

struct RewriteSummary {
  size_t layers = 0;  // That changed form.
  size_t source_bytes = 0, written_bytes = 0;
  std::map<std::string, std::vector<std::string>> kept;  // Matrices left as they were, by reason.
  std::vector<std::string> files_left_out;
};

/// To compressed-tensors, by rounding to nearest. `ignore` holds shell patterns of modules to leave.
RewriteSummary quantize_checkpoint(const Checkpoint& source, const fs::path& destination, Format format,
                                   const std::vector<std::string>& ignore,
                                   const RewriteOptions& options = {});

/// Quantised layers become plain `<module>.weight` tensors; other tensors are copied as they are.
RewriteSummary dequantize_checkpoint(const Checkpoint& source, const fs::path& destination, DType dtype,
                                     const RewriteOptions& options = {});

}  // namespace nybble
