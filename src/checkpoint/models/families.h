// What has to be known of models: which layers stay plain, which ones engines merge, and how experts are
// stored. A file has no module types, so this goes by names and by the config. families.cpp has all the data.
#pragma once

#include <array>
#include <optional>

#include "checkpoint/files/json.h"
#include "checkpoint/models/names.h"

namespace nybble {

/// What the unquantised model calls a weight, and how it holds it. A stack of experts has a further, leading
/// dimension.
enum class DenseForm : uint8_t {
  weight,             // <module>.weight, [N, K]
  bare,               // <module>, [N, K]
  bare_transposed,    // <module>, [K, N]
  weight_transposed,  // <module>.weight, [K, N]
};

inline bool is_transposed(DenseForm form) { return form >= DenseForm::bare_transposed; }

/// The layers of an expert. The last holds gate and up together.
enum class ExpertLayer : uint8_t { gate, up, down, gate_up };

/// Where a family differs from Llama and Qwen3-MoE.
struct Family {
  std::vector<std::string> model_types;

  std::array<std::string_view, 4> expert_layers{"gate_proj", "up_proj", "down_proj", "gate_up_proj"};
  std::optional<DenseForm> stacks;  // Set if Transformers' class reads its experts only as stacks.
  bool interleaved = false;         // Whether the rows of gate and up alternate where they are one layer.
  bool is_unstacked_on_loading = false;  // Whether Transformers splits them for compressed-tensors.
  bool weights_inputs = false;           // Whether a routing weight multiplies the expert's input.
  bool modelopt_stacks = false;          // Whether ModelOpt keeps its experts stacked.

  std::vector<std::string> conv1d;       // Patterns of the layers whose plain weights are transposed.
  std::vector<std::string> unsupported;  // Patterns of those that its class cannot run packed.
  std::vector<std::string> merged;       // Layers that vLLM runs as one with q, k and v.

  std::vector<std::string_view> dialects{"compressed-tensors"};  // In the order of preference.
  bool has_own_runtime = false;  // It takes ModelOpt's layout with only experts packed, in a shard a block.
  bool initialises_weights = false;  // Whether its class asks each linear layer for `weight` on loading.
  std::string_view why_not_vllm;
  std::string_view why_not_ct;  // Why Transformers cannot run it from compressed-tensors.

  // From the config.
  bool is_tested = false;     // Whether the tests show that nybble loads what it makes of such a model.
  bool is_diffusion = false;  // A model of diffusers.
  bool is_multimodal = false;
  int64_t depth = 0;  // The language model's blocks, or zero.

  DenseForm form_of(const std::string& module) const {
    return matches_any(conv1d, module) ? DenseForm::weight_transposed : DenseForm::weight;
  }
};

Family family_of(const Json& config);

/// The types of model for which `is_tested` holds.
const std::vector<std::string>& tested_model_types();

/// A matrix that is looked up, not multiplied.
bool is_embedding(std::string_view module);
bool is_head(const std::string& module);
bool is_router(const std::string& module);

/// Why a layer stays plain unless a rule names it.
struct Reservation {
  std::string_view role;  // Such as "a router". Empty for an ordinary layer.
  std::string word;       // A pattern names it if it has this in it. If empty, only its full name does.
};

constexpr std::string_view kTower = "part of a vision or audio tower", kDraft = "part of a draft block";

Reservation reservation_of(const std::string& module, const Family& family);

/// Regexes of heads, routers, towers and the like under any name that a loader may give them. None matches a
/// `packed` module. Heads are always among them, since a tied one is in the model and not in the file.
std::vector<std::string> regexes_of_roles(const std::vector<std::string>& plain,
                                          const std::vector<std::string>& packed);

/// Loaders add and remove these parts at the start of a name.
constexpr std::string_view kWrappers[] = {"model", "language_model", "backbone", "transformer"};
std::string unwrapped(std::string_view name);

/// Engines run layers such as q, k and v as one product, with one scheme and one tensor scale. The members of
/// such a group get the same key, and any other layer's key is its own name. Some layers are merged only in a
/// few families: without `family` they share a key too, which costs nothing.
std::string merge_key(const std::string& module, const Family* family = nullptr);

/// A layer of a block's experts.
struct ExpertPlace {
  std::string owner;  // The module that holds them all.
  int64_t index;      // Negative for a stack.
  ExpertLayer layer;
};

/// Empty unless its name is that of a stack, or with `is_stack` false that of one expert's layer.
std::optional<ExpertPlace> expert_place(const std::string& module, bool is_stack);

/// The inverse, as the family's own checkpoints spell it.
std::string expert_module(const ExpertPlace& place, const Family& family);

/// A block's experts run as one operation, so to a policy they are one module, which ends in `experts`.
std::string name_for_policy(const std::string& module);
inline bool is_expert(const std::string& module) { return name_for_policy(module) != module; }

}  // namespace nybble
