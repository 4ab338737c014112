// The model card of a new checkpoint. It is written to be published, so it names no local path.
#pragma once

#include "checkpoint/write/rewrite.h"

namespace nybble {

constexpr const char* kCard = "README.md";

/// What a card may say of a path: the hub's name for a model in its cache, and otherwise the last part.
std::string public_name(const fs::path& path);

/// The source's licence and other metadata are kept, and its text is not, since that describes another model.
std::string model_card(const Checkpoint& written, const RewriteSummary& summary,
                       const Provenance& provenance);

/// Whether the file is a card as nybble wrote it. Once somebody has edited it, it is theirs.
bool is_untouched_card(const fs::path& file);
bool has_room_for_card(const fs::path& folder);

}  // namespace nybble
