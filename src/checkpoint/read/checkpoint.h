// Opening a checkpoint: which files make it up, and which dialect reads them.
#pragma once

#include <set>
#include "checkpoint/layers/contents.h"

namespace nybble {

/// It marks a folder of diffusers that has a folder for each of a pipeline's models.
constexpr const char* kPipelineIndex = "model_index.json";

struct Checkpoint : Contents {
  /// `source` is a folder or one safetensors file. Throws unless every quantised tensor is accounted for.
  explicit Checkpoint(const fs::path& source, const ReadOptions& options = {});

  /// One with no files and nothing in it.
  Checkpoint() = default;
};

/// The names of all weight files that a checkpoint in this folder has or once had: the file or index that
/// would be read, and the shards. It is for replacing them, so it opens none and takes a damaged index for
/// empty.
std::set<fs::path> weight_files_in(const fs::path& folder);

}  // namespace nybble
