#include "checkpoint/models/names.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "support/text.h"

namespace nybble {

bool matches(const std::string& pattern, const std::string& module) {
  return fnmatch(pattern.c_str(), module.c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& module) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, module); });
}

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

std::string parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return std::string(name.substr(0, dot == std::string_view::npos ? 0 : dot));
}

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

std::vector<std::string> parts_of(std::string_view name) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin <= name.size(); begin += parts.back().size() + 1)
    parts.emplace_back(name.substr(begin, name.find('.', begin) - begin));
  return parts;
}

std::string pattern_of(std::string_view name) {
  std::vector<std::string> parts = parts_of(name);
  std::ranges::replace_if(parts, [](const std::string& part) { return whole_number(part).has_value(); }, "*");
  return formatted("{}", fmt::join(parts, "."));
}

std::vector<std::string> counted_by_pattern(const std::vector<std::string>& names) {
  std::map<std::string, std::vector<std::string>> alike;
  for (const std::string& name : names) alike[names.size() > 4 ? pattern_of(name) : name].push_back(name);
  std::vector<std::string> counted;
  counted.reserve(alike.size());
  for (const auto& [pattern, members] : alike)
    counted.push_back(members.size() == 1 ? members[0] : formatted("{} of {}", members.size(), pattern));
  return counted;
}

BlockPlace::BlockPlace(std::string_view module) {
  for (const std::string& part : parts_of(module)) {
    if (const auto number = whole_number(part)) {
      index = *number, rest = module.substr(list.size() + part.size());
      return;
    }
    list += part + ".";
  }
}

}  // namespace nybble
