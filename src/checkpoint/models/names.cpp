#include "checkpoint/models/names.h"

#include <fnmatch.h>

#include <algorithm>
#include <initializer_list>

namespace nybble {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

std::string_view last_part(std::string_view module) { return module.substr(module.rfind('.') + 1); }

}  // namespace

bool matches(const std::string& pattern, const std::string& module) {
  return fnmatch(pattern.c_str(), module.c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& module) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(pattern, module); });
}

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

bool is_embedding(std::string_view module) {
  // Members of a list of embeddings end in an index.
  const std::string_view name = last_part(module.substr(0, module.find_last_not_of(".0123456789") + 1));
  return name.find("emb") != std::string_view::npos ||
         is_one_of(name, {"wte", "wpe", "shared", "relative_attention_bias", "mask_token", "mask_tokens",
                          "iou_token"});
}

std::string reserved_role(const std::string& module) {
  const std::string_view name = last_part(module);
  if (is_one_of(name, {"lm_head", "embed_out", "proj_out", "classifier", "score", "qa_outputs"}) ||
      is_one_of(module, {"output", "head", "fast_output"}) || module.ends_with("predictions.decoder")) {
    return "an output head";
  }
  const bool router = is_one_of(name, {"gate", "router", "shared_expert_gate"}) ||
                      module.find(".router.") != std::string::npos;
  return router ? "a router" : "";
}

std::string name_for_policy(const std::string& module) {
  constexpr std::string_view kExperts = ".experts";
  const size_t at = ("." + module).find(".experts.");
  return at == std::string::npos ? module : module.substr(0, at + kExperts.size() - 1);
}

std::string merge_key(const std::string& module, bool only_certain) {
  struct Group {
    std::vector<std::string_view> always, sometimes;
  };
  static const Group kGroups[] = {{{"q_proj", "k_proj", "v_proj", "wq", "wk", "wv", "query", "key", "value"},
                                   {"g_proj", "b_proj", "f_a_proj", "output_gate_proj"}},
                                  {{"gate_proj", "up_proj", "w1", "w3"}},
                                  {{"q_a_proj", "kv_a_proj_with_mqa"}},
                                  {{"wq_a", "wkv"}},
                                  {{"in_proj_qkv", "in_proj_z"}},
                                  {{"in_proj_b", "in_proj_a"}},
                                  {{}, {"key_proj", "value_proj"}},
                                  {{}, {"fc1", "fc3"}}};
  const std::string_view name = last_part(module);
  for (const Group& group : kGroups) {
    if (std::ranges::count(group.always, name) > 0 ||
        (!only_certain && std::ranges::count(group.sometimes, name) > 0))
      return module.substr(0, module.size() - name.size()) + "<" + std::to_string(&group - kGroups) + ">";
  }
  return module;
}

}  // namespace nybble
