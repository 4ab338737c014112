#include "checkpoint/read/engines.h"

#include <algorithm>

#include "checkpoint/read/merged.h"
#include "support/text.h"

namespace nybble {
namespace {

/// The first reason that there is for any layer.
template <class WhyNot>
std::string first_reason(const Contents& checkpoint, WhyNot why_not) {
  for (const Layer& layer : checkpoint.layers) {
    if (std::string reason = why_not(layer); !reason.empty()) return reason;
  }
  return "";
}

bool is_one_of(std::string_view dialect, std::initializer_list<std::string_view> dialects) {
  return std::ranges::count(dialects, dialect) > 0;
}

std::string why_not_in_nybble(const Contents& checkpoint) {
  return first_reason(checkpoint, [&](const Layer& layer) -> std::string {
    if (is_embedding(layer.module)) return "";  // It is expanded.
    if (matches_any(checkpoint.family.unsupported, layer.module) ||
        (is_expert(layer.module) && layer.has_extras() && checkpoint.family.is_tested))
      return formatted("it cannot run {} packed", layer.module);
    return layer.why_unsupported().empty() ? "" : "it does not run " + layer.why_unsupported();
  });
}

std::string why_no_vllm_experts(const Layer& layer, const Contents& checkpoint) {
  const Format format = layer.shape.format;
  if (checkpoint.family.interleaved && !is_one_of(checkpoint.dialect, {"gpt-oss", "quark"}))
    return "it runs the experts of gpt-oss only as mxfp4 or fp8, in the dialects gpt-oss and quark";
  if (has_byte_scales(format) || checkpoint.dialect == "block-fp8") return "";
  if (checkpoint.dialect == "modelopt")
    return format == Format::fp8 ? "it has no FP8 experts with a scale per row in this dialect" : "";
  const bool fits = layer.activations == mode_like(format) &&
                    (format != Format::fp8_tensor || layer.has(Part::input_scale));
  return fits ? "" : "its FP8 experts need FP8 activations, scaled as the weights are";
}

std::string why_not_in_vllm(const Contents& checkpoint) {
  const std::string_view dialect = checkpoint.dialect;
  if (!is_one_of(dialect, {"compressed-tensors", "modelopt", "quark", "block-fp8", "gpt-oss"}))
    return formatted("only the plugin reads the dialect {}", dialect);
  if (!checkpoint.family.why_not_vllm.empty()) return std::string(checkpoint.family.why_not_vllm);
  if (!merge_conflicts(checkpoint.layers, checkpoint.plain, checkpoint.family).empty())
    return "layers that it merges disagree";
  const bool is_modelopt = dialect == "modelopt";
  return first_reason(checkpoint, [&](const Layer& layer) -> std::string {
    const Format format = layer.shape.format;
    if (is_embedding(layer.module)) return "it has no float-quantised embeddings";
    if (format == Format::nvfp4 && layer.activations != Activations::automatic &&
        layer.activations != Activations::nvfp4)
      return "it pairs NVFP4 weights only with NVFP4 or 16-bit activations";
    if (is_modelopt && (format == Format::mxfp4 || layer.has_extras()))
      return "it reads neither MXFP4, AWQ nor SVDQuant in this dialect";
    if (is_modelopt && reservation_of(layer.module, checkpoint.family).role == kTower)
      return "it builds vision towers plain in this dialect";
    if (layer.dense_form == DenseForm::weight_transposed && dialect != "compressed-tensors")
      return "it reads a packed Conv1D only in compressed-tensors";
    if (dialect == "gpt-oss" && layer.dense_form == DenseForm::bare) return "it does not read these names";
    if (dialect == "quark" && !is_fp4(format) && layer.activations == Activations::automatic)
      return "it has no weight-only FP8 in this dialect";
    return is_expert(layer.module) ? why_no_vllm_experts(layer, checkpoint) : "";
  });
}

/// For 4-bit experts on Hopper it chooses Humming, which stops at routing weights on an expert's input.
std::string option_for_vllm(const Contents& checkpoint) {
  const auto is_fp4_expert = [](const Layer& layer) {
    return is_expert(layer.module) && is_fp4(layer.shape.format);
  };
  return checkpoint.family.weights_inputs && std::ranges::any_of(checkpoint.layers, is_fp4_expert)
             ? "--moe-backend marlin"
             : "";
}

/// Its reader of compressed-tensors expands separate experts into a stack, and knows only some schemes.
std::string why_no_transformers_experts(const Layer& layer, const Family& family) {
  if (family.is_unstacked_on_loading) return "";
  if (family.stacks) return "its class reads only stacks of experts, and would leave them random";
  if (layer.shape.format == Format::nvfp4)
    return "it drops the tensor scales of NVFP4 experts, and gives wrong results";
  const bool is_tiled = layer.shape.format == Format::mxfp8 || layer.shape.format == Format::fp8_block;
  return is_tiled ? "it cannot expand 8-bit experts that have block scales" : "";
}

std::string why_not_in_transformers(const Contents& checkpoint) {
  const std::string_view dialect = checkpoint.dialect;
  if (!is_one_of(dialect, {"compressed-tensors", "quark", "block-fp8", "gpt-oss"}))
    return formatted("it does not read the dialect {}", dialect);
  const Family& family = checkpoint.family;
  if (!family.why_not_ct.empty() && (dialect == "compressed-tensors" || !family.conv1d.empty()))
    return std::string(family.why_not_ct);
  // Those that it would convert on loading.
  const bool has_plain_experts = std::ranges::any_of(checkpoint.plain, [&](const auto& entry) {
    const auto& [name, tensor] = entry;
    const bool is_in_class_form =
        family.is_unstacked_on_loading ? tensor.shape.size() == 2 : tensor.shape.size() != 2;
    return is_expert(name) && !is_in_class_form && reservation_of(name, family).role.empty();
  });
  return first_reason(checkpoint, [&](const Layer& layer) -> std::string {
    const Format format = layer.shape.format;
    if (is_embedding(layer.module)) return "it has no quantised embeddings";
    if (dialect == "quark" && is_expert(layer.module)) return "it has no packed experts in this dialect";
    if (dialect != "compressed-tensors") return "";
    if (family.initialises_weights && is_fp4(format))
      return "it cannot initialise 4-bit layers of this class";
    if (has_plain_experts && (is_fp4(format) || family.is_unstacked_on_loading))
      return "it looks for packed experts, and would leave the plain ones random";
    if (family.is_multimodal && !has_byte_scales(format) &&
        layer[format == Format::fp8_block ? Part::block_scales : Part::row_scales].dtype == "F32")
      return "in a multimodal model it computes in the type of the scales, so it runs only in float32";
    return is_expert(layer.module) ? why_no_transformers_experts(layer, family) : "";
  });
}

}  // namespace

std::vector<std::string> lines_on(const std::vector<EngineVerdict>& verdicts) {
  std::vector<std::string> able, lines;
  for (const auto& [engine, why_not, option] : verdicts) {
    if (why_not.empty()) able.push_back(option.empty() ? engine : formatted("{} with {}", engine, option));
    if (!why_not.empty()) lines.push_back(formatted("not for {}: {}", engine, why_not));
  }
  if (!able.empty()) lines.insert(lines.begin(), formatted("loads in: {}", fmt::join(able, ", ")));
  return lines;
}

std::vector<EngineVerdict> engines_for(const Contents& checkpoint) {
  if (checkpoint.layers.empty()) return {};
  std::vector<EngineVerdict> verdicts{{"nybble", why_not_in_nybble(checkpoint)}};
  if (checkpoint.dialect == "comfyui") {
    verdicts.push_back({"ComfyUI"});
  } else if (checkpoint.family.is_diffusion) {
    verdicts.push_back({"stock diffusers", "it reads none of these dialects"});
  } else {
    verdicts.push_back({"stock vLLM", why_not_in_vllm(checkpoint), option_for_vllm(checkpoint)});
    verdicts.push_back({"stock Transformers", why_not_in_transformers(checkpoint)});
  }
  return verdicts;
}

}  // namespace nybble
