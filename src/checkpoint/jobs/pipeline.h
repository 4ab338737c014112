// A pipeline of diffusers: model_index.json, and a folder for each component.
#pragma once

#include <functional>

#include "checkpoint/files/files.h"

namespace nybble {

bool is_pipeline(const fs::path& path);

/// Writes a pipeline in which `rewrite` has made each denoiser, and the other components are copies. It
/// replaces an old one as a whole or not at all. Returns the entries that stay behind.
std::vector<std::string> rewrite_pipeline(
    const fs::path& source, const fs::path& destination, bool overwrite,
    const std::function<void(const fs::path& from, const fs::path& to)>& rewrite);

}  // namespace nybble
