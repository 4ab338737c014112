#include "checkpoint/models/patterns.h"

#include <algorithm>
#include <map>
#include <optional>
#include <regex>

#include "checkpoint/models/families.h"
#include "support/text.h"

namespace nybble {
namespace {

constexpr size_t kMaxNameLength = 512;
constexpr size_t kMaxStates = 4096;

/// std::regex recurses over the pattern as counted repeats unroll it, and backtracks unless told not to.
std::optional<std::regex> compile(const std::string& pattern) {
  size_t states = pattern.size(), count = 0, lookaheads = 0;
  bool counting = false;
  for (size_t i = 0; i < pattern.size() && states <= kMaxStates; ++i) {
    const char c = pattern[i];
    lookaheads += static_cast<size_t>(pattern.compare(i, 3, "(?=") == 0 || pattern.compare(i, 3, "(?!") == 0);
    if (c == '{' || c == ',') count = 0, counting |= c == '{';
    if (counting && c >= '0' && c <= '9') count = std::min(10 * count + (c - '0'), kMaxStates + 1);
    if (counting && (c == '}' || pattern.compare(i + 1, 2, ",}") == 0))
      states *= std::max<size_t>(count, 1), counting = false;
  }
  if (states > kMaxStates || lookaheads > 2) return {};
  auto flags = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
  flags |= std::regex_constants::__polynomial;
#endif
  try {
    return std::regex(pattern, flags);
  } catch (const std::regex_error&) {
    return {};
  }
}

/// The fused layer that `module` is a member of, or a member of the one that it is.
std::string other_spelling(const std::string& module) {
  constexpr std::pair<std::string_view, std::string_view> kOthers[] = {
      {"q_proj", "qkv_proj"},       {"k_proj", "qkv_proj"},        {"v_proj", "qkv_proj"},
      {"qkv_proj", "q_proj"},       {"gate_proj", "gate_up_proj"}, {"up_proj", "gate_up_proj"},
      {"gate_up_proj", "gate_proj"}};
  const size_t last = module.rfind('.') + 1;
  for (const auto& [name, other] : kOthers) {
    if (std::string_view(module).substr(last) == name) return module.substr(0, last).append(other);
  }
  return "";
}

std::string escaped(std::string_view name) {
  std::string regex;
  for (const char c : name)
    regex += std::string(std::string_view(R"(.^$*+?()[]{}|\)").find(c) != std::string_view::npos, '\\') + c;
  return regex;
}

/// For each name without its wrappers and its block's index, the indices that it has.
using Indices = std::map<std::pair<std::string, std::string>, std::set<int64_t>>;

Indices indices_of(const std::vector<std::string>& modules) {
  Indices indices;
  for (const std::string& module : modules) {
    const std::string name = unwrapped(name_for_policy(module));
    const BlockPlace place(name);
    indices[{place.index < 0 ? name : place.list, place.rest}].insert(place.index);
  }
  return indices;
}

}  // namespace

std::vector<std::string> regexes_of(const std::vector<std::string>& modules,
                                    const std::vector<std::string>& others) {
  const Indices taken = indices_of(others);
  std::vector<std::string> regexes;
  for (auto [name, indices] : indices_of(modules)) {
    const auto& [list, rest] = name;
    const auto rival = taken.find(name);
    if (rival != taken.end())
      std::erase_if(indices, [&](int64_t index) { return rival->second.contains(index); });
    if (indices.empty()) continue;
    const std::string index = indices.contains(-1)   ? ""
                              : rival == taken.end() ? R"(\d+)"
                                                     : formatted("({})", fmt::join(indices, "|"));
    regexes.push_back(formatted(R"((({})\.)*{}{}{}{}$)", fmt::join(kWrappers, "|"), escaped(list), index,
                                escaped(rest), leaf_of(list + rest) == "experts" ? R"((\..*)?)" : ""));
  }
  return regexes;
}

Patterns::Patterns(const std::vector<std::string>& entries) {
  for (const std::string& entry : entries) {
    if (entry.starts_with("re:")) {
      if (auto regex = compile(entry.substr(3))) {
        patterns_.emplace_back([regex = std::move(*regex)](const std::string& module) {
          return std::regex_search(module, regex, std::regex_constants::match_continuous);
        });
      } else {
        unreadable_.push_back(entry);
      }
    } else if (entry.find_first_of("*?[") != std::string::npos) {
      patterns_.emplace_back([entry, bare = unwrapped(entry)](const std::string& module) {
        return matches(entry, module) || matches(entry + ".*", module) || matches(bare, unwrapped(module));
      });
    } else {
      names_.insert(entry), unwrapped_names_.insert(unwrapped(entry));
    }
  }
}

Patterns::Match Patterns::match(const std::string& module) const {
  if (names_.contains(module)) return Match::by_name;
  if (module.size() <= kMaxNameLength &&
      std::ranges::any_of(patterns_, [&](const auto& test) { return test(module); })) {
    return Match::by_pattern;
  }
  return names_.contains("Linear") ? Match::by_class : Match::none;
}

bool Patterns::mentions(const std::string& module) const {
  const std::string other = other_spelling(module);
  return mentions_as_spelled(module) || (!other.empty() && mentions_as_spelled(other));
}

bool Patterns::mentions_as_spelled(const std::string& module) const {
  if (match(module) > Match::by_class) return true;
  if (module.size() > kMaxNameLength) return false;
  // Runs of whole components, so that layers.1 does not cover layers.10.
  const std::string dotted = module + ".";
  const size_t bare = module.size() - unwrapped(module).size();
  for (size_t begin = 0; begin < dotted.size(); begin = dotted.find('.', begin) + 1) {
    for (size_t end = dotted.find('.', begin); end != std::string::npos; end = dotted.find('.', end + 1)) {
      const std::string_view run = std::string_view(dotted).substr(begin, end - begin);
      if (names_.contains(run) || (begin == bare && unwrapped_names_.contains(run))) return true;
    }
  }
  return false;
}

}  // namespace nybble
