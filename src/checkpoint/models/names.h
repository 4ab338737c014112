// The parts of modules' names, and shell patterns on them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace nybble {

/// `pattern` is a shell pattern, whose * matches dots too.
bool matches(const std::string& pattern, const std::string& module);
bool matches_any(const std::vector<std::string>& patterns, const std::string& module);

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings);

/// What stands before and after the last dot.
std::string parent_of(std::string_view name);
std::string_view leaf_of(std::string_view name);

std::vector<std::string> parts_of(std::string_view name);

/// layers.12.mlp becomes layers.*.mlp.
std::string pattern_of(std::string_view name);

/// For a reader: a few names as they are, and otherwise such as "30 of layers.*.mlp".
std::vector<std::string> counted_by_pattern(const std::vector<std::string>& names);

/// In `model.layers.12.mlp.up_proj`, the list is `model.layers.`, the index 12 and the rest `.mlp.up_proj`.
struct BlockPlace {
  std::string list, rest;
  int64_t index = -1;  // If it lies in no list of blocks.

  explicit BlockPlace(std::string_view module);
};

}  // namespace nybble
