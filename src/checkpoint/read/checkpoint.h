// Opening a checkpoint: which files make it up, and which dialect reads them.
#pragma once

#include <set>
#include "checkpoint/layers/contents.h"

namespace nybble {

struct Checkpoint : Contents {
  /// `source` is a folder or one safetensors file. Throws unless every quantised tensor is accounted for.
  explicit Checkpoint(const fs::path& source, const ReadOptions& options = {});
};

/// The names of all weight files that a checkpoint in this folder has or once had: the file or index that
/// would be read, and the shards. It is for replacing them, so it opens none and takes a damaged index for
/// empty.
std::set<fs::path> weight_files_in(const fs::path& folder);

}  // namespace nybble
