// The lists of modules in configs: exact names, shell patterns, and Python regexes behind "re:".
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

namespace nybble {

/// Regexes that match `modules` under any wrapper, and none of `others`. A block's experts count as one
/// module. A module is left out if one of the others has the same name under another wrapper.
std::vector<std::string> regexes_of(const std::vector<std::string>& modules,
                                    const std::vector<std::string>& others);

class Patterns {
 public:
  /// Entries that cannot be understood match nothing, and are listed in unreadable().
  explicit Patterns(const std::vector<std::string>& entries);

  /// How well the best entry names a linear layer, as compressed-tensors ranks them.
  enum class Match : uint8_t { none, by_class, by_pattern, by_name };
  Match match(const std::string& module) const;

  /// Also true if an entry means the module in another spelling: by its parent, fused with its siblings or
  /// split from them, or under another wrapper such as `model.`.
  bool mentions(const std::string& module) const;

  const std::vector<std::string>& unreadable() const { return unreadable_; }

 private:
  bool mentions_as_spelled(const std::string& module) const;

  std::set<std::string, std::less<>> names_, unwrapped_names_;
  std::vector<std::function<bool(const std::string&)>> patterns_;
  std::vector<std::string> unreadable_;
};

}  // namespace nybble
