// What a new checkpoint may replace in the folder that it goes to. Everything else there stays, as does the
// folder itself.
#pragma once

#include "checkpoint/read/checkpoint.h"

namespace nybble {

/// A calibration keeps its finished blocks in this folder of its destination, until a checkpoint is written
/// there.
constexpr const char* kProgressFolder = ".nybble-progress";

/// The old checkpoint's files that have to go for the `incoming` ones. Throws if the folder is in use and
/// `overwrite` is not set, or if one of those would replace a file that belongs to no checkpoint.
std::vector<fs::path> files_to_replace(const fs::path& folder, const std::vector<fs::path>& incoming,
                                       bool overwrite);

/// Throws if writing there would replace the source's own files.
void check_apart(const Contents& source, const fs::path& destination);

/// For other output, such as a report. Throws if the path is, or leads to, a file of a checkpoint: one that
/// exists, or one that is about to be written to `destination`.
void check_is_no_checkpoint_file(const fs::path& path, const fs::path& destination = {});

}  // namespace nybble
