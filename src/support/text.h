// Formatting, compiled once. Not for .cu files: nvcc cannot compile fmt 9.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace nybble {

std::string format_list(fmt::string_view format, fmt::format_args values);

/// As fmt::format, which is used from its headers alone and would cost every file seconds to compile.
template <class... Values>
std::string formatted(fmt::format_string<Values...> format, Values&&... values) {
  return format_list(format, fmt::make_format_args(values...));
}

}  // namespace nybble
