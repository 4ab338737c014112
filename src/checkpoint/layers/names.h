// Which layers are quantised by default. A file has no module types, so this goes by the names that models
// use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

/// `pattern` is a shell pattern, whose * matches dots too.
bool matches(const std::string& pattern, const std::string& module);
bool matches_any(const std::vector<std::string>& patterns, const std::string& module);

/// A matrix that is looked up, not multiplied.
bool is_embedding(std::string_view module);

/// Why a linear layer should stay as it is, or empty. `ignore` holds the user's shell patterns.
std::string reason_to_keep(const std::string& module, const std::vector<std::string>& ignore);

/// A block's experts run as one operation, so to a policy they are one module, which ends in `experts`.
std::string name_for_policy(const std::string& module);

/// Engines fuse q/k/v and gate/up into one product, and most allow it one tensor scale. The members of such a
/// group get the same key; any other layer's key is its own name.
std::string fusion_key(const std::string& module);

}  // namespace nybble
