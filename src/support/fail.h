// Formatted errors. Not for .cu files: nvcc cannot compile fmt 9.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "nybble/types.h"

namespace nybble {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// Runs `work`, and puts `subject` (a tensor or a file) in front of any error that it throws.
template <class Work>
decltype(auto) naming(std::string_view subject, Work&& work) {
  try {
    return std::forward<Work>(work)();
  } catch (const Error& error) {
    fail("{}: {}", subject, error.what());
  }
}

}  // namespace nybble
