// Formatted errors. Each is one line that is safe to print.
#pragma once

#include <utility>

#include "nybble/types.h"
#include "support/text.h"

namespace nybble {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(printable(formatted(format, std::forward<Args>(args)...)));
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
