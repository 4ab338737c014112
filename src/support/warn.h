// For a fallback that still gives the right result.
#pragma once

#include <mutex>
#include <set>

#include "support/text.h"

namespace nybble {

/// One line on stderr, the first time that the process has this to say.
inline void say_once(const std::string& line) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::lock_guard lock(mutex);
  if (said.insert(line).second) std::fputs(formatted("nybble: {}\n", line).c_str(), stderr);
}

template <class... Values>
void warn(fmt::format_string<Values...> message, Values&&... values) {
  say_once("warning: " + formatted(message, std::forward<Values>(values)...));
}

}  // namespace nybble
