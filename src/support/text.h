// Making and reading text. Not for .cu files: nvcc cannot compile fmt 9.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <optional>
#include <string>
#include <vector>

namespace nybble {

std::string format_list(fmt::string_view format, fmt::format_args values);

/// As fmt::format, which is used from its headers alone and would cost every file seconds to compile.
template <class... Values>
std::string formatted(fmt::format_string<Values...> format, Values&&... values) {
  return format_list(format, fmt::make_format_args(values...));
}

/// With control characters, and bytes that are not UTF-8, written as escapes. A name from a file then cannot
/// steer a terminal or pass for another line.
std::string printable(std::string_view text);

/// "a, b, c and 7 more"
std::string some_of(const std::vector<std::string>& names);

/// Of one to nine digits and nothing else.
std::optional<int64_t> whole_number(std::string_view text);

}  // namespace nybble
