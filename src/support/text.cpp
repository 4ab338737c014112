#include "support/text.h"

namespace nybble {

std::string format_list(fmt::string_view format, fmt::format_args values) {
  return fmt::vformat(format, values);
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  if (names.size() <= kShown + 1) return formatted("{}", fmt::join(names, ", "));
  return formatted("{} and {} more", fmt::join(names.begin(), names.begin() + kShown, ", "),
                   names.size() - kShown);
}

std::optional<int64_t> whole_number(std::string_view text) {
  if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != std::string_view::npos)
    return {};
  return std::stoll(std::string(text));
}

}  // namespace nybble
