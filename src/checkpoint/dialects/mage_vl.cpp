// Mage-VL: comfy-kitchen's NVFP4 or FP8 under names of its own. Its runtime quantises activations above a
// threshold of tokens, which applies to some roles of layer.
#include <algorithm>
#include <set>
#include <sstream>

#include "checkpoint/dialects/common.h"

namespace nybble::dialect {
namespace mage_vl {
namespace {

constexpr const char* kKey = "mage_vl_quantization";
constexpr const char *kNvfp4 = "native_nvfp4_w4a4", *kFp8 = "scaled_fp8_w8a8";
constexpr size_t kModulesInItsRuntime = 252;

std::string role_of(const std::string& module) { return module.substr(module.rfind('.') + 1); }

/// A list, or one string with commas.
std::vector<std::string> roles_in(const Json& config) {
  std::vector<std::string> roles;
  for (std::string entry : texts_in(config, "smallm_roles")) {
    std::ranges::replace(entry, ',', ' ');
    std::istringstream words(entry);
    for (std::string role; words >> role;) roles.push_back(role);
  }
  return roles;
}

void read_thresholds(Contents& checkpoint, const Json& config) {
  const std::string backend = text_in(config, "smallm_backend");
  if (backend.empty() || backend == "off") return;
  if (backend != "w4a16_gemv" && backend != "w8a16_gemv")
    fail("expected smallm_backend to be off, w4a16_gemv or w8a16_gemv, found '{}'", backend);
  std::vector<std::string> roles = roles_in(config), unknown;
  if (roles.empty()) roles.emplace_back("all");
  for (const std::string& role : roles) {
    bool known = false;
    for (Layer& layer : checkpoint.layers) {
      const std::string dotted = "." + layer.module;
      if (role != "all" && !dotted.ends_with("." + role) && !dotted.ends_with("." + role + "_proj")) continue;
      layer.exact_tokens = count_in(config, "smallm_threshold", 1), known = true;
    }
    if (!known) unknown.push_back(role);
  }
  checkpoint.warn("smallm_roles that name no layer", unknown);
}

bool claims(const Contents& checkpoint) { return !member(checkpoint.config, kKey).is_null(); }

void read(Contents& checkpoint, const ReadOptions& /*options*/) {
  const Json& config = object_in(checkpoint.config, kKey);
  const std::string format = text_in(config, "format");
  if (!format.empty() && format != kNvfp4 && format != kFp8)
    fail("expected format {} or {} in {}, found '{}'", kNvfp4, kFp8, kKey, format);
  std::vector<std::string> contradicted;
  read_each(checkpoint, stems(checkpoint, ".qdata"), [&](LayerReader& layer) {
    if (layer.has_tensor(".weight_block_scale")) {
      take_qdata_nvfp4(layer);
    } else {
      layer.take_codes(Format::fp8_tensor, ".qdata");
      layer.take_tensor_scale(".weight_scale");
      layer.activations = Activations::fp8_tensor;
    }
    layer.take(Part::bias, ".bias_bf16");
    if (format == (layer.shape.format == Format::nvfp4 ? kFp8 : kNvfp4)) contradicted.push_back(layer.module);
  });
  checkpoint.warn("not in the format that the config gives", contradicted);
  read_thresholds(checkpoint, config);
  for (const auto& item : config.items()) {
    if (item.key() != "format" && !item.key().starts_with("smallm_"))
      checkpoint.settings["mage_vl"][item.key()] = item.value();
  }
}

Fit lay_out(const Layer& source) {
  LayerWriter layer(source);
  if (source.shape.format == Format::nvfp4) {
    put_qdata_nvfp4(layer);
  } else {
    layer.put_codes(".qdata");
    layer.put_scale(Part::row_scales, ".weight_scale");
    layer.activations = Activations::fp8_tensor;
  }
  layer.keep(Part::bias, ".bias_bf16", "BF16");
  layer.exact_tokens = source.exact_tokens;
  return layer;
}

void describe(Draft& draft) {
  const bool nvfp4 = draft.layers.empty() || draft.layers[0].shape.format == Format::nvfp4;
  std::set<std::string> roles;
  int64_t threshold = 0;
  for (const Layer& layer : draft.layers) {
    if (layer.shape.format != draft.layers[0].shape.format) {
      fail("mage-vl holds one format, and {} is {} where {} is {}; --format with --requantize makes them one",
           layer.module, name(layer.shape.format), draft.layers[0].module,
           name(draft.layers[0].shape.format));
    }
    if (layer.exact_tokens > 0) roles.insert(role_of(layer.module));
    threshold = std::max(threshold, layer.exact_tokens);
  }
  for (Layer& layer : draft.layers)
    layer.exact_tokens = roles.contains(role_of(layer.module)) ? threshold : 0;

  Json& config = draft.config[kKey] = object_in(draft.settings, "mage_vl");
  config.update({{"format", nvfp4 ? kNvfp4 : kFp8},
                 {"smallm_backend", roles.empty() ? "off"
                                    : nvfp4       ? "w4a16_gemv"
                                                  : "w8a16_gemv"}});
  if (!roles.empty()) config.update({{"smallm_threshold", threshold}, {"smallm_roles", roles}});
  if (draft.layers.size() != kModulesInItsRuntime) {
    draft.notes.push_back(
        formatted("Mage-VL's own runtime expects its {} language projections quantised, and no others; "
                  "here {} layers are",
                  kModulesInItsRuntime, draft.layers.size()));
  }
}

}  // namespace
}  // namespace mage_vl

const Dialect kMageVl{.name = "mage-vl",
                      .formats = {Format::nvfp4, Format::fp8_tensor},
                      .claims = mage_vl::claims,
                      .read = mage_vl::read,
                      .lay_out = mage_vl::lay_out,
                      .describe = mage_vl::describe};

}  // namespace nybble::dialect
