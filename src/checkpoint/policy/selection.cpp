#include "checkpoint/policy/selection.h"

#include <algorithm>

#include "checkpoint/layers/layer.h"
#include "checkpoint/models/names.h"
#include "support/fail.h"

namespace nybble {
namespace {

std::string role_of(const Candidate& candidate) {
  return candidate.goes_by_name ? reserved_role(candidate.names[0]) : "";
}

bool matches_a_name(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); });
}

std::string why_kept(const Candidate& layer, const std::optional<Recipe>& recipe,
                     const std::vector<std::string>& ignore) {
  if (std::ranges::any_of(ignore,
                          [&](const std::string& pattern) { return matches_a_name(pattern, layer.names); }))
    return "ignored by request";
  if (!recipe) return role_of(layer).empty() ? "no rule of the policy matches it" : role_of(layer);
  if (!recipe->format) return "kept by the policy";
  if (!layer.why_unsupported.empty()) return layer.why_unsupported;
  // A block's stacks run as one operation, so they are quantised or left together.
  const int block = block_size(*recipe->format);
  if (layer.cols % block != 0 || (layer.stacking != Stacking::none && layer.rows % block != 0))
    return formatted("its width is not a multiple of {}", block);
  if (layer.stacking >= Stacking::halves &&
      shares_scale_tiles(*recipe->format, layer.cols, layer.stacking == Stacking::interleaved))
    return "gate and up would share tiles of scales";
  return "";
}

}  // namespace

std::vector<Choice> select_layers(const std::vector<Candidate>& candidates, const Policy& policy,
                                  const std::vector<std::string>& ignore,
                                  const std::vector<std::string>& other_names) {
  for (const std::string& pattern : ignore) {
    if (!matches_a_name(pattern, other_names) &&
        std::ranges::none_of(candidates,
                             [&](const Candidate& layer) { return matches_a_name(pattern, layer.names); }))
      fail("no layer matches the pattern '{}'", pattern);
  }
  std::vector<Policy::Subject> subjects;
  for (const Candidate& layer : candidates)
    subjects.push_back({name_for_policy(layer.names[0]), !role_of(layer).empty()});
  const std::vector<std::optional<Recipe>> recipes = policy.assign(subjects);

  std::vector<Choice> choices;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& layer = candidates[i];
    const Choice& choice =
        choices.emplace_back(recipes[i].value_or(Recipe{}), why_kept(layer, recipes[i], ignore));
    if (choice.why_kept.empty())
      naming(layer.names[0], [&] { check_recipe(choice.recipe, layer.rows, layer.cols, layer.is_expert); });
  }
  return choices;
}

}  // namespace nybble
