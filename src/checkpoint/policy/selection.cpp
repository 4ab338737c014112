#include "checkpoint/policy/selection.h"

#include <algorithm>

#include "checkpoint/layers/layer.h"
#include "checkpoint/models/names.h"
#include "support/fail.h"

namespace nybble {
namespace {

std::vector<Policy::Subject> subjects_of(const std::vector<Candidate>& candidates,
                                         const std::optional<Family>& family) {
  std::vector<Policy::Subject> subjects;
  for (const Candidate& layer : candidates) {
    subjects.push_back(
        {name_for_policy(layer.names[0]), family ? reservation_of(layer.names[0], *family) : Reservation{}});
  }
  // A model that is only a tower, or only a draft block, is there to be quantised.
  if (std::ranges::any_of(subjects, [](const Policy::Subject& one) { return one.reservation.role.empty(); }))
    return subjects;
  for (auto& [module, reservation] : subjects) {
    if (reservation.role == kTower || reservation.role == kDraft) reservation = {};
  }
  return subjects;
}

bool matches_a_name(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return matches(pattern, name); });
}

std::string why_kept(const Candidate& layer, std::string_view role, const std::optional<Recipe>& recipe,
                     const std::vector<std::string>& ignore) {
  if (std::ranges::any_of(ignore,
                          [&](const std::string& pattern) { return matches_a_name(pattern, layer.names); }))
    return "ignored by request";
  if (!recipe) return std::string(role.empty() ? "no rule of the policy matches it" : role);
  if (!recipe->format) return "kept by the policy";
  if (!layer.why_unsupported.empty()) return layer.why_unsupported;
  const int block = block_size(*recipe->format);
  const bool fits = layer.cols % block == 0 && (!layer.is_block || layer.rows % block == 0);
  return fits ? "" : formatted("its width is not a multiple of {}", block);
}

}  // namespace

std::vector<Choice> select_layers(const std::vector<Candidate>& candidates, const Policy& policy,
                                  const std::vector<std::string>& ignore, const std::optional<Family>& family,
                                  const std::vector<std::string>& other_names) {
  for (const std::string& pattern : ignore) {
    if (!matches_a_name(pattern, other_names) &&
        std::ranges::none_of(candidates,
                             [&](const Candidate& layer) { return matches_a_name(pattern, layer.names); }))
      fail("no layer matches the pattern '{}'", pattern);
  }
  const std::vector<Policy::Subject> subjects = subjects_of(candidates, family);
  const std::vector<std::optional<Recipe>> recipes = policy.assign(subjects);

  std::vector<Choice> choices;
  std::map<std::string, std::string>
      kept;  // A block's experts are one subject, and are quantised or left together.
  for (size_t i = 0; i < candidates.size(); ++i) {
    Candidate layer = candidates[i];
    if (family && matches_any(family->unsupported, layer.names[0]))
      layer.why_unsupported = "its class cannot run it packed";
    choices.push_back(
        {recipes[i].value_or(Recipe{}), why_kept(layer, subjects[i].reservation.role, recipes[i], ignore)});
    if (!choices[i].why_kept.empty()) kept.emplace(subjects[i].module, choices[i].why_kept);
  }
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& layer = candidates[i];
    if (const auto found = kept.find(subjects[i].module); found != kept.end()) {
      choices[i].why_kept = found->second;
      continue;
    }
    const bool of_experts = layer.is_block || is_expert(layer.names[0]);
    naming(layer.names[0], [&] { check_recipe(choices[i].recipe, layer.rows, layer.cols, of_experts); });
  }
  return choices;
}

}  // namespace nybble
