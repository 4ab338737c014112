#include "support/text.h"

namespace nybble {

std::string format_list(fmt::string_view format, fmt::format_args values) {
  return fmt::vformat(format, values);
}

}  // namespace nybble
