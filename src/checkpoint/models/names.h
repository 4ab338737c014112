// What a module's name says about it. A file has no module types, so this goes by the names that models use.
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

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings);

/// A matrix that is looked up, not multiplied.
bool is_embedding(std::string_view module);

/// "an output head" or "a router", which stay as they are unless a rule names them. Empty for any other
/// layer.
std::string reserved_role(const std::string& module);

/// A block's experts run as one operation, so to a policy they are one module, which ends in `experts`.
std::string name_for_policy(const std::string& module);

/// Engines run layers such as q, k and v as one product, with one scheme and one tensor scale. The members of
/// such a group get the same key, and any other layer's key is its own name. Some layers are merged only in a
/// few families: they share a key too, which costs nothing, unless `only_certain` is set.
std::string merge_key(const std::string& module, bool only_certain = false);

}  // namespace nybble
