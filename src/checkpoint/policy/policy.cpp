#include "checkpoint/policy/policy.h"

#include <algorithm>
#include <bit>

#include "checkpoint/layers/layer.h"
#include "checkpoint/models/names.h"
#include "formats/transform.h"
#include "support/fail.h"

namespace nybble {
namespace {

void expect_keys(const Json& object, std::initializer_list<std::string_view> keys) {
  if (!object.is_object()) fail("expected an object, found {}", brief(object));
  for (const auto& item : object.items()) {
    if (std::ranges::count(keys, item.key()) == 0)
      fail("expected keys out of {}; found {}", fmt::join(keys, ", "), brief(item.key()));
    if (item.value().is_null() || item.value() == Json::array() || item.value() == "")
      fail("expected a value for '{}', found {}", item.key(), brief(item.value()));
  }
}

int64_t count_up_to(const Json& rule, const std::string& key, int64_t most) {
  const int64_t count = count_in(rule, key);
  if (count > most) fail("expected '{}' to be at most {}, found {}", key, most, count);
  return count;
}

Recipe recipe_in(const Json& rule, Recipe recipe) {
  constexpr int64_t kMax = 1 << 30, kMaxHadamard = 1024;
  if (const std::string format = text_in(rule, "format"); !format.empty())
    recipe.format = format == "keep" ? std::nullopt : std::optional(parse_format(format));
  if (rule.contains("activations")) recipe.activations = parse_activations(text_in(rule, "activations"));
  recipe.exact_tokens = count_up_to(rule, "exact_tokens", kMax);
  recipe.hadamard = count_up_to(rule, "hadamard", kMaxHadamard);
  recipe.rotations = count_up_to(rule, "rotations", kMaxRotationLayers);
  recipe.low_rank = count_up_to(rule, "low_rank", kMax);
  recipe.sparse_channels = count_up_to(rule, "sparse_channels", kMax);
  if (const Json& clip = member(rule, "clip"); !clip.is_null()) {
    if (!clip.is_number() || !(clip > 0 && clip <= 1))
      fail("expected 'clip' to be above 0 and at most 1, found {}", brief(clip));
    recipe.clip = clip;
  }
  if (recipe.hadamard == 1 || std::popcount(static_cast<uint64_t>(recipe.hadamard)) > 1)
    fail("expected 'hadamard' to be a power of two from 2 up, found {}", recipe.hadamard);
  if (recipe.hadamard > 0 && recipe.rotations > 0) fail("expected 'hadamard' or 'rotations', found both");
  if (!recipe.format && (recipe.has_options() || rule.contains("activations") || recipe.exact_tokens > 0))
    fail("expected no settings for layers that are kept, found some");
  return recipe;
}

}  // namespace

void check_recipe(const Recipe& recipe, int64_t rows, int64_t cols, bool of_experts) {
  if (of_experts && recipe.has_options())
    fail("expected no clipping, transform or correction for experts, found some in their rule");
  for (const int64_t size : {recipe.hadamard, recipe.rotations > 0 ? int64_t{kRotationGroup} : 0}) {
    if (size > 0 && cols % size != 0)
      fail("expected a multiple of {} inputs for its rule's transform, found {}", size, cols);
  }
  if (recipe.low_rank > std::min(rows, cols))
    fail("expected a low_rank of at most {}, found {}", std::min(rows, cols), recipe.low_rank);
  if (recipe.sparse_channels > cols)
    fail("expected at most {} sparse_channels, found {}", cols, recipe.sparse_channels);
}

Policy::Span Policy::Span::parse(const Json& entry) {
  if (entry.is_number_integer() && std::abs(entry.get<double>()) < 1e9) return {entry, entry};
  const std::string text = entry.is_string() ? entry.get<std::string>() : "";
  if (text.starts_with("middle:")) {
    if (const int64_t count = whole_number(text.substr(7)).value_or(0); count > 0) return {.middle = count};
  }
  const size_t dash = text.find('-');
  const auto first = whole_number(text.substr(0, dash)), last = whole_number(text.substr(dash + 1));
  if (!first || !last || *first > *last)
    fail(R"(expected layers such as 3, -1, "4-7" or "middle:6", found {})", brief(entry));
  return {*first, *last};
}

std::pair<int64_t, int64_t> Policy::Span::in(int64_t depth) const {
  const int64_t begin = middle > 0 ? (depth - middle) / 2 : first < 0 ? depth + first : first;
  const int64_t end = middle > 0 ? begin + middle : begin + last - first + 1;
  if (begin < 0 || end > depth) {
    fail("expected layers among the {} that there are, found {}", depth,
         middle > 0 ? formatted("the middle {}", middle) : formatted("layer {}", last));
  }
  return {begin, end};
}

bool Policy::Rule::names(const Subject& subject) const {
  if (matches_any(except, subject.module)) return false;
  const Reservation& reservation = subject.reservation;
  if (reservation.role.empty()) return modules.empty() || matches_any(modules, subject.module);
  return std::ranges::any_of(modules, [&](const std::string& pattern) {
    return pattern == subject.module ||
           (!reservation.word.empty() && pattern.find(reservation.word) != std::string::npos &&
            matches(pattern, subject.module));
  });
}

Policy::Policy(const Recipe& recipe) : rules_{{.recipe = recipe}} {}

Policy::Policy(const Json& description, const Recipe& defaults, std::string origin)
    : origin_(std::move(origin)) {
  naming(origin_, [&] {
    expect_keys(description, {"rules", "budget"});
    const Json &rules = member(description, "rules"), &budget = member(description, "budget");
    if (!rules.is_array()) fail("expected a list of 'rules', found {}", brief(rules));
    if (!budget.is_null() && !(budget.is_number() && budget > 4 && budget <= 32))
      fail("expected a 'budget' of more than 4 and at most 32 bits a weight, found {}", brief(budget));
    budget_ = description.value("budget", 0.0);
    for (const Json& rule : rules) {
      naming(formatted("rule {}", rules_.size() + 1), [&] {
        expect_keys(rule, {"modules", "except", "layers", "format", "activations", "exact_tokens", "clip",
                           "hadamard", "rotations", "low_rank", "sparse_channels"});
        std::vector<Span> spans;
        const Json& layers = member(rule, "layers");
        if (layers.is_object()) Span::parse(layers);  // It throws; the loop would take the members.
        for (const Json& entry : layers) spans.push_back(Span::parse(entry));
        rules_.push_back({texts_in(rule, "modules"), texts_in(rule, "except"), spans,
                          recipe_in(rule, defaults), brief(rule)});
      });
    }
  });
}

Policy Policy::load(const std::string& name, const Recipe& defaults) {
  if (const Json rules = preset(name); !rules.is_null()) return {rules, defaults, "policy " + name};
  if (!is_present(name)) {
    fail("expected a policy file, or a preset such as mxfp8_slow, w4a16_mlp or budget:5.5; found '{}'", name);
  }
  const MappedFile file(name);
  return {naming(name, [&] { return parse_json_object(file.bytes(), true); }), defaults, name};
}

std::vector<std::optional<Recipe>> Policy::assign(const std::vector<Subject>& subjects) const {
  std::map<std::string, int64_t> depths;
  for (const Subject& subject : subjects) {
    const BlockPlace place(subject.module);
    if (subject.reservation.role != kDraft)
      depths[place.list] = std::max(depths[place.list], place.index + 1);
  }
  std::vector<std::optional<Recipe>> recipes(subjects.size());
  for (const Rule& rule : rules_) {
    naming(formatted("{}: rule {}", origin_, &rule - rules_.data() + 1), [&] {
      size_t matched = 0, taken = 0;
      for (size_t i = 0; i < subjects.size(); ++i) {
        const BlockPlace place(subjects[i].module);
        if (!rule.names(subjects[i]) || (!rule.layers.empty() && place.index < 0)) continue;
        bool inside = rule.layers.empty();
        for (const Span& span : rule.layers) {
          const auto [begin, end] = naming(place.list + "*", [&] { return span.in(depths[place.list]); });
          inside |= begin <= place.index && place.index < end;
        }
        matched += inside;
        if (inside && !recipes[i]) recipes[i] = rule.recipe, ++taken;
      }
      if (taken > 0 || origin_.empty()) return;
      fail("expected it to match a linear layer, found {}: {}",
           matched > 0 ? "only layers that earlier rules take" : "none", rule.text);
    });
  }
  return recipes;
}

}  // namespace nybble
