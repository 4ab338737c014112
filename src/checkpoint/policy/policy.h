// Which layer gets which format and options. docs/policies.md describes the files.
#pragma once

#include <optional>

#include "checkpoint/files/json.h"
#include "checkpoint/models/families.h"
#include "nybble/linear.h"

namespace nybble {

struct Recipe {
  std::optional<Format> format;  // Empty leaves the layer as it is.
  std::optional<Activations> activations;
  int64_t exact_tokens = 0;

  // The options, which only the Python package applies.
  double clip = 1;
  int64_t hadamard = 0, rotations = 0, low_rank = 0, sparse_channels = 0;

  bool has_options() const { return clip != 1 || hadamard + rotations + low_rank + sparse_channels > 0; }
  bool operator==(const Recipe&) const = default;
};

/// Throws unless the options suit such a weight.
void check_recipe(const Recipe& recipe, int64_t rows, int64_t cols, bool of_experts);

class Policy {
 public:
  /// One recipe for every layer.
  explicit Policy(const Recipe& recipe);
  Policy(Format format) : Policy(Recipe{format}) {}

  /// `defaults` has the format and activations of a rule that gives none. Errors start with `origin`.
  Policy(const Json& description, const Recipe& defaults, std::string origin);

  /// A preset's name, or else a file.
  static Policy load(const std::string& name, const Recipe& defaults);

  struct Subject {
    std::string module;
    Reservation reservation;
  };

  /// The first rule that matches decides. Empty where none does. Throws if a rule takes nothing.
  std::vector<std::optional<Recipe>> assign(const std::vector<Subject>& subjects) const;

  /// Null unless it is one recipe for every layer.
  const Recipe* only_recipe() const { return origin_.empty() ? &rules_[0].recipe : nullptr; }

  /// In bits for each weight that the rules quantise. Zero if there is none.
  double budget() const { return budget_; }

 private:
  /// From `first` to `last`, which count from the end if they are negative; or so many in the middle.
  struct Span {
    int64_t first = 0, last = 0, middle = 0;

    static Span parse(const Json& entry);
    std::pair<int64_t, int64_t> in(int64_t depth) const;
  };

  struct Rule {
    std::vector<std::string> modules, except;
    std::vector<Span> layers;
    Recipe recipe;
    std::string text;

    bool names(const Subject& subject) const;
  };

  std::vector<Rule> rules_;
  double budget_ = 0;
  std::string origin_;
};

/// Null unless there is a preset of this name.
Json preset(std::string_view name);

}  // namespace nybble
