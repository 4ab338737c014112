// The files that belong to a model beside its weights and its config. A model's folder often holds tokens,
// data and logs as well, so only what is known to belong is ever copied or replaced.
#pragma once

#include <set>
#include "checkpoint/layers/contents.h"

namespace nybble {

/// The files of the first three kinds only make sense together, and loaders pick up whichever they find.
enum class CompanionKind : uint8_t { generation, tokenizer, processor, other };

/// Empty for a file that is not known by its name, which is relative to the model's folder.
std::optional<CompanionKind> companion_kind(const fs::path& name);

/// Shell patterns of all such names.
std::vector<std::string> companion_patterns();

struct Companions {
  std::set<fs::path> files;
  std::vector<std::string>
      left_out;  // Without hidden entries. A folder of which nothing is taken stands once, with a slash.
};

/// Those known by name, and the code, modules and checksummed files that the model's own files name. Throws
/// for one that cannot be read or is a Git LFS pointer.
Companions companions_of(const Contents& checkpoint);

}  // namespace nybble
