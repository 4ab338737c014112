#include "checkpoint/models/families.h"

#include <algorithm>
#include <set>

#include "support/text.h"

namespace nybble {
namespace {

using Strings = std::vector<std::string>;

constexpr std::array<std::string_view, 4> kNumbered{"w1", "w3", "w2", "w13"};

// Granite's stacks lie beside its experts, not in them.
constexpr std::string_view kGraniteBlock = "block_sparse_moe";
constexpr std::string_view kGraniteGateUp = "input_linear", kGraniteDown = "output_linear";

bool is_granite_stack(const std::string& module) {
  return (leaf_of(module) == kGraniteGateUp || leaf_of(module) == kGraniteDown) &&
         leaf_of(parent_of(module)) == kGraniteBlock;
}

const std::vector<Family>& families() {
  static const std::vector<Family> kFamilies{
      {.model_types = {"mixtral", "minimax", "minimax_m2", "phimoe", "lfm2_moe"}, .expert_layers = kNumbered},
      {.model_types = {"deepseek_v4"},
       .expert_layers = kNumbered,
       .why_not_ct = "its class runs only in float32, and it expands packed weights to BF16"},
      {.model_types = {"minimax_m3_vl"},
       .expert_layers = kNumbered,
       .merged = {"index_q_proj", "index_k_proj"}},
      {.model_types = {"kimi_linear"}, .expert_layers = kNumbered, .merged = {"b_proj", "f_a_proj"}},
      {.model_types = {"glm5_next"}, .merged = {"b_proj", "f_a_proj", "g_a_proj"}},
      {.model_types = {"olmo_hybrid"}, .merged = {"g_proj"}},
      {.model_types = {"gemma4", "gemma4_text", "diffusion_gemma", "hy_v4", "mistral4", "zaya",
                       "granitemoe_swa", "dots3_note", "unlimited_ocr", "hy_v4_vl", "lara_mini",
                       "muse_spark"},
       .stacks = DenseForm::bare},
      {.model_types = {"granitemoe", "granitemoeshared", "granitemoehybrid"}, .stacks = DenseForm::weight},
      {.model_types = {"qwen3_vl_moe", "qwen3_vl_moe_text", "openai_privacy_filter"},
       .stacks = DenseForm::bare_transposed},
      {.model_types = {"llama4", "llama4_text"},
       .stacks = DenseForm::bare_transposed,
       .is_unstacked_on_loading = true,
       .weights_inputs = true,
       .modelopt_stacks = true},
      {.model_types = {"gpt_oss"},
       .stacks = DenseForm::bare_transposed,
       .interleaved = true,
       .modelopt_stacks = true,
       .dialects = {"gpt-oss", "quark", "modelopt", "compressed-tensors"}},
      {.model_types = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"},
       .conv1d = {"*.c_attn", "*.q_attn", "*.c_proj", "*.c_fc"},
       .why_not_ct = "it has no packed Conv1D, and would leave those layers random"},
      {.model_types = {"naive_n05_flash"},
       .dialects = {"modelopt", "compressed-tensors"},
       .has_own_runtime = true},
      {.model_types = {"falcon"}, .initialises_weights = true},
      {.model_types = {"t5", "mt5", "umt5"}, .initialises_weights = true, .why_not_vllm = "it has no T5"},
      {.model_types = {"longcat_flash", "ernie4_5_vl_moe"}, .unsupported = {"*.experts.*"}},
  };
  return kFamilies;
}

/// A layer has the role if its name's last part, or with `is_parent` any part, matches one of these.
struct Role {
  std::string_view role;
  bool is_parent;
  Strings parts;
};

constexpr std::string_view kHead = "an output head", kRouter = "a router";

const std::vector<Role>& roles() {
  static const std::vector<Role> kRoles{
      {kHead,
       false,
       {"*lm_head", "embed_out", "classifier", "score", "qa_outputs", "vocab_projector", "output_projection",
        "ctc_head", "lm_loss", "decoder"}},
      {kDraft, true, {"mtp", "mtp_*"}},
      {kTower, true, {"vision*",     "*_vision",       "visual*",       "*projector",  "vpm",
                      "vit",         "sam_model",      "image_encoder", "audio_tower", "audio_encoder",
                      "embed_audio", "speech_encoder", "apm",           "connector",   "resampler*",
                      "merger",      "aligner",        "qformer",       "mlp1",        "patch_merge_mlp"}},
      {kRouter, false, {"gate", "shared_expert_gate"}},
      {kRouter, true, {"router"}},
      {"part of an attention indexer", true, {"indexer"}},
      {"a gate of the delta rule", false, {"in_proj_a", "in_proj_b", "in_proj_ba"}},
      {"a grouped product", false, {"wo_a", "o_a_proj"}},
  };
  return kRoles;
}

/// These are heads only outside any block.
const Strings kOuterHeads{"proj_out", "model.proj_out", "output", "head", "fast_output", "pred_layer.proj"};

/// The layers of a diffusion model's block that turn the time step into scales and shifts.
const Strings kModulations{"norm*", "*_mod", "*modulation*", "time_emb_proj"};

struct MergedGroup {
  Strings always, sometimes;
};

const std::vector<MergedGroup>& merged_groups() {
  static const std::vector<MergedGroup> kGroups{
      {{"q_proj", "k_proj", "v_proj", "wq", "wk", "wv", "query", "key", "value", "wq_du", "wk_dv", "wv_dv",
        "wr_du"},
       {"g_proj", "b_proj", "f_a_proj", "g_a_proj", "output_gate_proj", "index_q_proj", "index_k_proj"}},
      {{"gate_proj", "up_proj", "w1", "w3"}},
      {{"q_a_proj", "kv_a_proj_with_mqa"}},
      {{"wq_a", "wkv", "wgate"}},
      {{"in_proj_qkv", "in_proj_z"}},
      {{"in_proj_b", "in_proj_a"}},
      {{}, {"key_proj", "value_proj"}},
      {{}, {"fc1", "fc3"}}};
  return kGroups;
}

bool has(const Strings& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

/// The part of the module's name that matches, or empty.
std::string part_matching(const Strings& patterns, const Strings& parts, bool is_parent) {
  const auto found = std::find_if(is_parent ? parts.begin() : parts.end() - 1, parts.end(),
                                  [&](const std::string& part) { return matches_any(patterns, part); });
  return found != parts.end() ? *found : "";
}

std::string type_of(const Json& config) {
  const Json& type = member(config, "model_type");
  return type.is_string() ? type.get<std::string>() : "";
}

}  // namespace

const std::vector<std::string>& tested_model_types() {
  static const Strings kTypes{
      "llama",       "mistral",      "qwen2",         "qwen3",        "phi3",        "mixtral",
      "qwen3_moe",   "qwen3_next",   "qwen3_5",       "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text",
      "qwen3_vl",    "gemma3",       "gemma3_text",   "gemma4",       "gemma4_text", "llama4",
      "llama4_text", "deepseek_v3",  "deepseek_v4",   "glm4_moe",     "gpt_oss",     "nemotron_h",
      "granitemoe",  "qwen3_vl_moe", "minimax_m3_vl", "falcon",       "gpt2",        "whisper",
      "t5"};
  return kTypes;
}

Family family_of(const Json& config) {
  const Json& text = config.contains("text_config") ? config["text_config"] : config;
  const auto found = std::ranges::find_if(families(), [&](const Family& family) {
    return has(family.model_types, type_of(config)) || has(family.model_types, type_of(text));
  });
  Family family = found != families().end() ? *found : Family{};
  family.is_diffusion = type_of(config).empty() && config.contains("_class_name");
  family.is_tested = has(tested_model_types(), type_of(config));
  family.is_multimodal = config.contains("vision_config") || config.contains("audio_config");
  if (const Json& depth = member(text, "num_hidden_layers"); depth.is_number_integer()) family.depth = depth;
  return family;
}

bool is_embedding(std::string_view module) {
  // Members of a list of embeddings end in an index.
  const std::string_view name = leaf_of(module.substr(0, module.find_last_not_of(".0123456789") + 1));
  static const Strings kOthers{"wte",        "wpe",         "shared",   "relative_attention_bias",
                               "mask_token", "mask_tokens", "iou_token"};
  return (name.find("emb") != std::string_view::npos && name != "embed_out") || has(kOthers, name);
}

bool is_head(const std::string& module) {
  return has(kOuterHeads, module) || matches_any(roles()[0].parts, std::string(leaf_of(module)));
}

Reservation reservation_of(const std::string& module, const Family& family) {
  if (is_head(module)) return {kHead};
  const Strings parts = parts_of(module);
  const BlockPlace place(module);
  if (family.is_diffusion) {
    if (place.index < 0 || place.list.find("embed") != std::string::npos)
      return {"outside the blocks", parts[0]};
    const std::string word = part_matching(kModulations, parts, true);
    if (!word.empty()) return {"a modulation", word};
  }
  // DeepSeek and GLM number their draft blocks on from the model's last.
  if (family.depth > 0 && place.index >= family.depth && unwrapped(place.list) == "layers.")
    return {kDraft, formatted(".{}", place.index)};
  for (const Role& role : roles()) {
    const std::string word = part_matching(role.parts, parts, role.is_parent);
    if (!word.empty()) return {role.role, role.role == kRouter ? "" : word};
  }
  return {};
}

bool is_router(const std::string& module) { return reservation_of(module, {}).role == kRouter; }

std::vector<std::string> regexes_of_roles(const Strings& plain, const Strings& packed) {
  std::set<std::string> parts[2][2];  // Of the plain and the packed; the last ones and all.
  for (const bool is_packed : {false, true}) {
    for (const std::string& module : is_packed ? packed : plain) {
      parts[is_packed][0].emplace(leaf_of(module));
      for (std::string& part : parts_of(module)) parts[is_packed][1].insert(std::move(part));
    }
  }
  Strings regexes;
  for (const Role& role : roles()) {
    const auto occurs = [&](const std::string& pattern, bool is_packed) {
      return std::ranges::any_of(parts[is_packed][role.is_parent],
                                 [&](const std::string& part) { return matches(pattern, part); });
    };
    Strings spellings = role.parts;
    if (role.role == kHead) spellings.emplace_back("proj_out");
    std::erase_if(spellings, [&](const std::string& pattern) { return occurs(pattern, true); });
    // A loader may call one kind of router by the other's name.
    const bool is_wanted =
        role.role == kHead || (role.role == kRouter && std::ranges::any_of(packed, is_expert)) ||
        std::ranges::any_of(spellings, [&](const std::string& one) { return occurs(one, false); });
    if (!is_wanted || spellings.empty()) continue;
    std::string any;
    for (const char c : formatted("{}", fmt::join(spellings, "|")))
      any += c == '*' ? R"(\w*)" : std::string(1, c);
    regexes.push_back(formatted(R"((.*\.)?({}){}$)", any, role.is_parent ? R"((\..*)?)" : ""));
  }
  return regexes;
}

std::string unwrapped(std::string_view name) {
  while (name.find('.') != std::string_view::npos &&
         std::ranges::count(kWrappers, name.substr(0, name.find('.'))) > 0)
    name.remove_prefix(name.find('.') + 1);
  return std::string(name);
}

std::string merge_key(const std::string& module, const Family* family) {
  const std::string_view name = leaf_of(module);
  for (const MergedGroup& group : merged_groups()) {
    if (has(group.always, name) ||
        (has(group.sometimes, name) && (family == nullptr || has(family->merged, name))))
      return formatted("{}.<{}>", parent_of(module), &group - merged_groups().data());
  }
  return module;
}

std::optional<ExpertPlace> expert_place(const std::string& module, bool is_stack) {
  const std::string parent = parent_of(module);
  const std::string_view name = leaf_of(module);
  if (is_stack && is_granite_stack(module))
    return ExpertPlace{parent + ".experts", -1,
                       name == kGraniteDown ? ExpertLayer::down : ExpertLayer::gate_up};
  const int64_t index = is_stack ? -1 : whole_number(leaf_of(parent)).value_or(-1);
  if (!is_stack && index < 0) return {};
  for (const auto& spelling : {Family().expert_layers, kNumbered}) {
    if (const auto* found = std::ranges::find(spelling, name); found != spelling.end())
      return ExpertPlace{is_stack ? parent : parent_of(parent), index,
                         static_cast<ExpertLayer>(found - spelling.begin())};
  }
  return {};
}

std::string expert_module(const ExpertPlace& place, const Family& family) {
  const auto layer = static_cast<size_t>(place.layer);
  if (place.index >= 0) return formatted("{}.{}.{}", place.owner, place.index, family.expert_layers[layer]);
  if (family.stacks == DenseForm::weight)
    return formatted("{}.{}", parent_of(place.owner),
                     place.layer == ExpertLayer::down ? kGraniteDown : kGraniteGateUp);
  return formatted("{}.{}", place.owner, Family().expert_layers[layer]);
}

std::string name_for_policy(const std::string& module) {
  constexpr std::string_view kExperts = ".experts";
  const size_t at = ("." + module).find(".experts.");
  if (at != std::string::npos) return module.substr(0, at + kExperts.size() - 1);
  return is_granite_stack(module) ? parent_of(module) + ".experts" : module;
}

}  // namespace nybble
