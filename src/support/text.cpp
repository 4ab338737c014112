#include "support/text.h"

#include <bit>

namespace nybble {
namespace {

/// The length of the character that `text` starts with, or zero if that is not to be printed.
size_t printable_length(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  if (byte(0) < 0x80) return byte(0) >= 0x20 && byte(0) != 0x7F;
  const size_t length = std::countl_one(byte(0));
  if (length < 2 || length > std::min<size_t>(4, text.size())) return 0;
  char32_t code = byte(0) & 0x7F >> length;
  for (size_t i = 1; i < length; ++i) {
    if (byte(i) >> 6 != 2) return 0;
    code = code << 6 | (byte(i) & 0x3F);
  }
  constexpr char32_t kLeast[] = {0xA0, 0x800, 0x10000};  // Below are C1 controls and overlong forms.
  const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code < kLeast[length - 2] || code > 0x10FFFF || reorders || is_surrogate ? 0 : length;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    result += length > 0 ? std::string(text.substr(0, length))
                         : formatted("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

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
