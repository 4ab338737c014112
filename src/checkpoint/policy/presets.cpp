// The policies that have names: S2-Pro's, for any depth and either naming style, and budgets.
#include <charconv>

#include "checkpoint/models/names.h"
#include "checkpoint/policy/policy.h"

namespace nybble {
namespace {

/// Removes `prefix` if `text` starts with it.
bool take(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::optional<int64_t> take_number(std::string_view& text) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return whole_number(digits);
}

// A model with one stack of blocks has only the slow one.
using Names = std::initializer_list<const char*>;
constexpr Names kBlocks{"*.[0-9]*.*"}, kFastBlocks{"*fast_layers.*", "*audio_decoder.layers.*"};
constexpr Names kMlps{"*.feed_forward.*", "*.mlp.*", "*.block_sparse_moe.*", "*.fc[12]"};
constexpr Names kGateAndUp{"*.w[13]",        "*.gate_proj",     "*.up_proj",
                           "*.gate_up_proj", "*.dense_h_to_4h", "*.fc1"};
constexpr Names kDown{"*.w2", "*.down_proj", "*.dense_4h_to_h", "*.fc2"};

Json rule_for(Names modules, const char* format, const char* activations, bool slow_only = true) {
  Json rule{{"modules", std::vector(modules)}, {"format", format}, {"activations", activations}};
  if (slow_only) rule["except"] = std::vector(kFastBlocks);
  return rule;
}

Json mxfp8_rule(std::string_view where) {
  const auto on = [](Names modules, bool slow_only) {
    return rule_for(modules, "mxfp8", "mxfp8", slow_only);
  };
  if (where == "slow_mlp") return on(kMlps, true);
  if (where == "slow" || where == "slow_transformer") return on(kBlocks, true);
  if (where == "fast") return on(kFastBlocks, false);
  return where == "all" ? on(kBlocks, false) : Json();
}

Json nvfp4_rules(std::string_view where, const char* activations) {
  const auto on = [&](Names modules) { return rule_for(modules, "nvfp4", activations); };
  const Json rest = mxfp8_rule("slow");
  if (where == "mlp") return Json::array({on(kMlps)});
  if (where == "all" || where == "slow_transformer") return Json::array({on(kBlocks)});
  if (where == "both_stacks") return Json::array({rule_for(kBlocks, "nvfp4", activations, false)});
  if (where == "slow_mxfp8_fast") return {on(kBlocks), mxfp8_rule("fast")};
  if (where == "mlp_mxfp8_attention") return {on(kMlps), rest};
  if (where == "down_mxfp8_rest") return {on(kDown), rest};
  if (!take(where, "gate_up")) return {};
  Json rule = on(kGateAndUp);
  if (take(where, "_middle")) {
    rule["layers"] = "middle:" + std::to_string(take_number(where).value_or(0));
  } else if (take(where, "_layers")) {
    do {
      const std::optional<int64_t> first = take_number(where);
      const std::optional<int64_t> last = take(where, "-") ? take_number(where) : first;
      if (!first || !last) return {};
      rule["layers"].push_back(std::to_string(*first) + "-" + std::to_string(*last));
    } while (take(where, ","));
  }
  return where == "_mxfp8_rest" ? Json{rule, rest} : Json();
}

}  // namespace

Json preset(std::string_view name) {
  if (take(name, "budget:")) {
    double bits = 0;
    const auto [end, error] = std::from_chars(name.begin(), name.end(), bits);
    if (error != std::errc() || end != name.end()) return {};
    return {{"rules", Json::array({Json::object()})}, {"budget", bits}};
  }
  Json rules;
  if (take(name, "mxfp8_")) {
    if (const Json rule = mxfp8_rule(name); !rule.is_null()) rules.push_back(rule);
  } else if (const bool w4a4 = take(name, "w4a4_"); w4a4 || take(name, "w4a16_")) {
    rules = nvfp4_rules(name, w4a4 ? "nvfp4" : "auto");
  }
  return rules.is_null() ? rules : Json{{"rules", rules}};
}

}  // namespace nybble
